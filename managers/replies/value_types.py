"""Finds the JSON types that a schema allows."""

import json
from typing import Any

from continuo.managers.replies.format import ANY_VALUE, JSON_TYPES, ValueTypes
from continuo.managers.replies.literals import type_of
from continuo.managers.structured.schemas import BRANCHES, Schema, referred_to, type_names

# References could multiply the work. A value beyond these limits has the type that its text spells.
_MOST_PARTS = 64
_MOST_VISITS = 4096


def value_types(schema: Any, root: Any, depth: int) -> ValueTypes:
    """Returns the types of a schema's values, and those of their members down to `depth` levels."""
    num_visits = 0

    def visit(own: Any, levels: int) -> ValueTypes:
        nonlocal num_visits
        num_visits += 1
        parts = _parts(own, root) if num_visits < _MOST_VISITS else []
        found = {kind for part in parts for kind in _own_types(part)}
        types = tuple(kind for kind in JSON_TYPES if kind in found) or JSON_TYPES
        properties: dict[str, ValueTypes] = {}
        items = None
        for part in parts if levels else ():
            if isinstance(part.get("properties"), dict):
                properties |= {key: visit(member, levels - 1) for key, member in part["properties"].items()}
            if "items" in part:
                items = visit(part["items"], levels - 1)
        return ValueTypes(types, {key: member for key, member in properties.items() if member != ANY_VALUE}, items)

    return visit(schema, depth)


def _parts(schema: Any, root: Any) -> list[Schema]:
    """Returns a schema with all that it refers to or has as a branch."""
    parts: list[Schema] = []
    pending = [schema]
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
    values = [part["const"]] if "const" in part else part.get("enum")
    return [type_of(json.dumps(value)) for value in values] if isinstance(values, list) else []
