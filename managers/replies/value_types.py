"""Finds the JSON types that a schema allows."""

import json
from collections import defaultdict
from typing import Any

from continuo.managers.replies.format import JSON_TYPES, ValueTypes
from continuo.managers.replies.literals import as_json, type_of
from continuo.managers.structured.schemas import BRANCHES, Schema, referred_to, type_names

# References could multiply the work. A value beyond these limits has the type that its text spells.
_MOST_PARTS = 64
_MOST_VISITS = 4096


def value_types(schema: Any, root: Any, depth: int) -> ValueTypes:
    """Returns the types of a schema's values, and those of their members down to `depth` levels."""
    num_visits = 0

    def visit(schemas: list[Any], levels: int) -> ValueTypes:
        """`schemas` are alternatives."""
        nonlocal num_visits
        num_visits += 1
        parts = _parts(schemas, root) if num_visits < _MOST_VISITS else []
        found = {kind for part in parts for kind in _own_types(part)}
        types = tuple(kind for kind in JSON_TYPES if kind in found) or JSON_TYPES
        constants = [value for part in parts for value in _constants(part) if isinstance(value, str)]
        strings = tuple(text for text in constants if as_json(text)) if types != ("string",) else ()
        members: dict[str, list[Any]] = defaultdict(list)
        others = []
        for part in parts if levels else ():
            for key, member in part["properties"].items() if isinstance(part.get("properties"), dict) else ():
                members[key].append(member)
            others += [part[key] for key in ("items", "additionalProperties") if isinstance(part.get(key), dict)]
        properties = {key: visit(own, levels - 1) for key, own in members.items()}
        return ValueTypes(types, properties, visit(others, levels - 1) if others else None, strings)

    return visit([schema], depth)


def _parts(schemas: list[Any], root: Any) -> list[Schema]:
    """Returns schemas with all that they refer to or have as branches."""
    parts: list[Schema] = []
    pending = list(schemas)
    while pending and len(parts) < _MOST_PARTS:
        part = pending.pop()
        if isinstance(part, dict) and not any(part is earlier for earlier in parts):
            parts.append(part)
            pending.append(referred_to(part.get("$ref"), root))
            pending += [branch for key in BRANCHES if isinstance(part.get(key), list) for branch in part[key]]
    return parts


def _own_types(part: Schema) -> list[str]:
    if named := type_names(part):
        return [*named, "null"] if part.get("nullable") is True else named
    return [type_of(json.dumps(value)) for value in _constants(part)]


def _constants(part: Schema) -> list[Any]:
    values = [part["const"]] if "const" in part else part.get("enum")
    return values if isinstance(values, list) else []
