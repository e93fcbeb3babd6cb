"""Reads a setting whose value is a JSON object: as text from a flag, or as a mapping from a file or from Python."""

import json
import os
from typing import Any


def json_object(name: str, value: Any) -> dict[str, Any]:
    """Returns a copy that is made of JSON's types, or raises a `ValueError` that names the setting."""
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value, default=os.fspath))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} cannot be {value!r}: it must be a JSON object ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{name} cannot be {value!r}: it must be a JSON object")
    return parsed


def with_dotted_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings with each `name.key: value`, as vLLM spells one key of an object, put into `name`."""
    merged = {name: value for name, value in values.items() if "." not in name}
    spellings = {name.replace("-", "_"): name for name in merged}
    for dotted, value in values.items():
        if "." not in dotted:
            continue
        first, *keys, last = dotted.split(".")
        name = spellings.setdefault(first.replace("-", "_"), first)
        inner = merged[name] = json_object(name, merged.get(name) or {})
        for key in keys:
            inner = inner.setdefault(key.replace("-", "_"), {})
            if not isinstance(inner, dict):
                raise ValueError(f"{dotted} is a key of {key}, which is not an object")
        inner[last.replace("-", "_")] = _typed(value)
    return merged


def _typed(value: Any) -> Any:
    """Reads text as JSON if it is that, so that `3` is a number and `ngram` a string."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return value
