"""Adjusts JSON schemas before they are compiled. Each function changes its argument in place."""

import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array", "dict": "object"}
_LOOKS_AROUND_OR_BACK = re.compile(r"\(\?<?[=!]|\\[1-9k]")
_EXACT_INTEGERS = 2**53  # llguidance holds numbers as doubles


def subschemas(schema: Any) -> Iterator[Schema]:
    """Itself, and all that it holds."""
    pending = [schema]
    while pending:
        if isinstance(own := pending.pop(), list):
            pending += own
        elif isinstance(own, dict):
            yield own
            pending += [own.get(key) for key in (*_BRANCHES, "items", "prefixItems", "additionalProperties")]
            pending += [list(own[key].values()) for key in _BY_NAME if isinstance(own.get(key), dict)]


def has_inexact_constant(schema: Schema) -> bool:
    values = [schema.get("const"), schema.get("enum")]
    for value in values:
        if isinstance(value, int) and abs(value) > _EXACT_INTEGERS:
            return True
        values += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return False


def close_objects(schema: Schema) -> None:
    """Forbids properties that are not listed, unless several schemas share the listing of one object's."""
    every = list(subschemas(schema))
    for own in every:
        joins_several = isinstance(own.get("allOf"), list) and len(own["allOf"]) > 1
        if joins_several or ("properties" in own and own.keys() & {*_BRANCHES, "$ref"}):
            return
    for own in every:
        listed, required = own.get("properties"), own.get("required")
        unlisted = isinstance(required, list) and isinstance(listed, dict) and set(map(str, required)) - listed.keys()
        if isinstance(listed, dict) and (listed or own is schema) and not unlisted:
            own.setdefault("additionalProperties", False)


def relax(schema: Schema) -> None:
    """Drops or mends what tools often have, and llguidance refuses even when it is lenient."""
    for own in subschemas(schema):
        if _LOOKS_AROUND_OR_BACK.search(str(own.get("pattern", ""))):
            del own["pattern"]
        if has_inexact_constant(own):
            own.pop("const", None)
            own.pop("enum", None)
        if isinstance(kind := own.get("type"), str) and kind not in (*_TYPES.values(), "null"):
            del own["type"]
            own.update({"type": _TYPES[kind]} if kind in _TYPES else {})
