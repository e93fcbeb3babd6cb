"""Takes out of a schema, in place, just the keywords that no grammar can enforce, and says which they were."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from continuo.managers.needs import Steps
from continuo.managers.structured.schemas import (
    BRANCHES,
    BY_NAME,
    FORMATS,
    NESTED,
    TYPE_ALIASES,
    Schema,
    has_inexact_constant,
    subschemas,
)

_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
)
_LOOKS_AROUND_OR_BACK = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9k])")
# Where keywords clash, the earlier is kept. Those that hold schemas go first, so that each of theirs is tried in place.
_HOLDERS = (*BY_NAME, *BRANCHES, *NESTED)
_SHAPES = ("type", "required", "enum", "const")
_DETAILS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "minProperties", "maxProperties"),
    *("$schema", "$id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "contentSchema", "x-guidance"),
)


class _Site(NamedTuple):
    """One keyword in one part of a schema."""

    schema: Schema
    keyword: str
    value: Any


def drop_known_faults(schema: Schema) -> set[str]:
    """Drops or mends what tools often have and llguidance refuses, without compiling. Returns the keywords dropped."""
    dropped = set()
    for part in subschemas(schema):
        for keyword in _ANNOTATIONS:  # they only make the grammar long
            part.pop(keyword, None)
        kind = part.get("type")
        if isinstance(kind, str):
            part["type"] = TYPE_ALIASES.get(kind, kind)
        for keyword in _known_faults(part):
            del part[keyword]
            dropped.add(keyword)
        properties = part.get("properties")
        if not isinstance(properties, dict):
            continue
        for name, value in properties.items():
            if not isinstance(value, dict | bool):
                properties[name] = {}
                dropped.add("properties")
    return dropped


def _known_faults(part: Schema) -> list[str]:
    faults = [*_NEVER_ENFORCED]
    if _LOOKS_AROUND_OR_BACK.search(str(part.get("pattern", ""))):
        faults.append("pattern")
    if part.get("format") not in FORMATS and part.get("type") not in ("integer", "number"):
        faults.append("format")
    faults += [keyword for keyword in ("const", "enum") if has_inexact_constant({keyword: part.get(keyword)})]
    return [keyword for keyword in faults if keyword in part]


def drop_other_faults(schema: Schema, check: Callable[[Schema], Steps[None]]) -> Steps[set[str]]:
    """Finds the keywords at fault by bisection, drops them and returns them.

    `check` raises a `ValueError` for a schema that does not compile.
    """

    def compiles(candidate: Schema) -> Steps[bool]:
        try:
            yield from check(candidate)
        except ValueError:
            return False
        return True

    if (yield from compiles(schema)):
        return set()
    has_one_of = any("oneOf" in part for part in subschemas(schema))
    if has_one_of and (yield from compiles(_with_one_of_as_any_of(schema))):
        schema |= _with_one_of_as_any_of(schema)
        return {"oneOf"}
    sites = _take_sites(schema)
    yield from check(schema)  # if even the bare schema fails, no keyword is to blame

    def put_back(group: list[_Site]) -> Steps[set[str]]:
        """Restores those of the keywords with which the schema still compiles, and returns the others."""
        for site in group:
            site.schema[site.keyword] = site.value
        # A lone keyword is tried twice, since a check can also fail by accident.
        num_tries = 1 if len(group) > 1 else 2
        for _ in range(num_tries):
            if (yield from compiles(_with_one_of_as_any_of(schema))):
                return set()
        for site in group:
            del site.schema[site.keyword]
        if len(group) == 1:
            return {group[0].keyword}
        half = len(group) // 2
        from_first_half = yield from put_back(group[:half])
        from_second_half = yield from put_back(group[half:])
        return from_first_half | from_second_half

    dropped = yield from put_back(sites)
    if has_one_of and not (yield from compiles(schema)):
        schema |= _with_one_of_as_any_of(schema)
        dropped.add("oneOf")
    return dropped


def _with_one_of_as_any_of(schema: Schema) -> Schema:
    """Has llguidance read `oneOf` as `anyOf`. Otherwise it must be able to prove that no value fits two branches."""
    guidance = schema.get("x-guidance")
    if not isinstance(guidance, dict):
        guidance = {}
    return schema | {"x-guidance": guidance | {"coerce_one_of": True}}


def _take_sites(schema: Schema) -> list[_Site]:
    """Removes every keyword, and lists them in the order in which to put them back."""
    parts = list(subschemas(schema))
    sites = []
    for keywords in (_HOLDERS, ("$ref",), _SHAPES, _DETAILS):
        for part in parts:
            for keyword in keywords:
                if keyword in part:
                    value = part.pop(keyword)
                    sites.append(_Site(part, keyword, value))
    return sorted(sites, key=lambda site: site.value is False)  # a ban on other properties or items comes last
