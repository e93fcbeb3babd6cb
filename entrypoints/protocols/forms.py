"""Reads the fields of a multipart form, in which every value is text or a file."""

from collections.abc import Iterable
from typing import Any

from continuo.configs.fates import Fate, Fates


def fields_of_form(items: Iterable[tuple[str, str | bytes]]) -> dict[str, Any]:
    """Returns a form's fields. `a[]` or a repeated `a` is a list, `a[b]` is an object, and an empty value is unset."""
    values_by_name: dict[str, list[str | bytes]] = {}
    for name, value in items:
        if value != "":
            values_by_name.setdefault(name, []).append(value)
    fields: dict[str, Any] = {}
    objects: dict[str, dict[str, Any]] = {}
    for name, values in values_by_name.items():
        field, _, key = name.removesuffix("]").partition("[")
        if key:
            objects.setdefault(field, {})[key] = values[-1]
        elif name.endswith("[]") or len(set(values)) > 1:
            fields[field] = values
        else:
            fields[field] = values[0]
    return fields | objects


def with_form_spellings(fates: Fates) -> Fates:
    """Adds the text of each value that asks for nothing, such as "false" beside False."""
    return {name: _with_spellings(fate) for name, fate in fates.items()}


def _with_spellings(fate: Fate) -> Fate:
    spellings: list[str] = []
    for value in fate.unless:
        if isinstance(value, bool):
            spellings += [str(value), str(value).lower(), str(int(value))]
        elif isinstance(value, int | float):
            spellings += [str(float(value)), f"{value:g}"]
    return fate._replace(unless=(*fate.unless, *spellings))
