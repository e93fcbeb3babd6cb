"""Splits a JSON schema into alternatives that each have one type, for a grammar that writes each type its own way."""

import json
from typing import Any

from continuo.managers.replies.format import JSON_TYPES
from continuo.managers.replies.literals import type_of
from continuo.managers.structured.schemas import CONSTRAINING, Schema, referred_to, type_names

_MOST_BRANCHES = 256


class SchemaBranches:
    def __init__(self, root: Schema, skipped: set[str]) -> None:
        """`skipped` gets the keywords whose meaning the alternatives lose."""
        self._root = root
        self._skipped = skipped
        self._num_steps = 0

    def of(self, schema: Any) -> list[Schema]:
        """Returns schemas with one `type`, no `$ref`, `allOf`, `anyOf` or `oneOf`, and any constants in `enum`."""
        self._num_steps = 0
        return [typed for branch in self._flat(schema) for typed in _by_type(branch)]

    def standalone(self, schema: Schema) -> Schema:
        """Returns a part of the root schema as a schema whose references still hold."""
        guidance = {"x-guidance": self._root["x-guidance"]} if "x-guidance" in self._root else {}
        if '"$ref"' not in json.dumps(schema):
            return schema | guidance
        text = json.dumps(schema | {"$defs": {"root": self._root}})
        moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return moved | guidance

    def _flat(self, schema: Any) -> list[Schema]:
        self._num_steps += 1
        if self._num_steps > _MOST_BRANCHES:
            raise ValueError(f"a value's schema has more than {_MOST_BRANCHES} branches, or refers to itself")
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        branches = [{key: value for key, value in schema.items() if key in CONSTRAINING}]
        if "$ref" in branches[0]:
            reference = branches[0].pop("$ref")
            target = self._root if reference == "#" else referred_to(reference, self._root)
            if target is None:
                self._skipped.add("$ref")
            branches = self._joined(branches, self._flat(target), "$ref")
        for part in schema.get("allOf", ()):
            branches = self._joined(branches, self._flat(part), "allOf")
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                options = [branch for part in schema[keyword] for branch in self._flat(part)]
                if keyword == "oneOf" and _may_overlap(options):
                    self._skipped.add(keyword)
                branches = self._joined(branches, options, keyword)
        return [{key: own[key] for key in own if key not in ("allOf", "anyOf", "oneOf")} for own in branches]

    def _joined(self, firsts: list[Schema], seconds: list[Schema], keyword: str) -> list[Schema]:
        if len(firsts) * len(seconds) > _MOST_BRANCHES:
            raise ValueError(f"a value's schema has more than {_MOST_BRANCHES} branches")
        return [self._both(first, second, keyword) for first in firsts for second in seconds]

    def _both(self, first: Schema, second: Schema, keyword: str) -> Schema:
        both = first | second
        for key in first.keys() & second.keys() - {"allOf", "anyOf", "oneOf"}:
            if key == "required":
                both[key] = [*first[key], *second[key]]
            elif key == "properties":
                shared = first[key].keys() & second[key].keys()
                both[key] = (
                    first[key] | second[key] | {own: {"allOf": [first[key][own], second[key][own]]} for own in shared}
                )
            elif first[key] != second[key]:
                self._skipped.add(keyword)
        return both


def _by_type(schema: Schema) -> list[Schema]:
    kinds = type_names(schema) or list(JSON_TYPES)
    if "const" not in schema and "enum" not in schema:
        return [schema | {"type": kind} for kind in kinds]
    values: dict[str, list[Any]] = {}
    for value in [schema["const"]] if "const" in schema else schema["enum"]:
        kind = type_of(json.dumps(value))
        if kind in kinds or (kind == "integer" and "number" in kinds):
            values.setdefault(kind, []).append(value)
    return [{"type": kind, "enum": listed} for kind, listed in values.items()]


def _may_overlap(options: list[Schema]) -> bool:
    """Returns whether a value may fit two of the options. Objects are told apart by a constant, as a union's tag."""
    kinds = [
        own["type"].replace("integer", "number") for option in options for own in _by_type(option) if _is_open(own)
    ]
    return len(set(kinds)) < len(kinds)


def _is_open(schema: Schema) -> bool:
    members = schema.get("properties", {}).values()
    return "enum" not in schema and not any(isinstance(member, dict) and "const" in member for member in members)
