"""Writes messages briefly, so that a trace can be read."""

import msgspec

_LEFT_OUT = frozenset({"settings", "description", "model_config", "entry", "child", "vocabulary"})
_MOST_ITEMS = 12


def describe(value):
    """Returns a struct's text without the fields that have their defaults, and without bulky ones."""
    if isinstance(value, msgspec.Struct):
        shown = []
        for field in msgspec.structs.fields(value):
            item = getattr(value, field.name)
            is_default = item == field.default or (field.default_factory is not msgspec.NODEFAULT and not item)
            if field.name in ("prompt_token_ids", "hashes"):
                shown.append(f"{field.name}=<{len(item)}>")
            elif not is_default and field.name not in _LEFT_OUT:
                shown.append(f"{field.name}={describe(item)}")
        return f"{type(value).__name__}({', '.join(shown)})"
    if isinstance(value, list):
        more = ", ..." if len(value) > _MOST_ITEMS else ""
        return f"[{', '.join(map(describe, value[:_MOST_ITEMS]))}{more}]"
    return repr(value)


def trace_line(seconds, parts):
    return f"{seconds:9.4f}  " + " ".join(part if isinstance(part, str) else describe(part) for part in parts)
