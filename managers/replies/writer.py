"""Writes tool calls in a format, for a prompt whose template does not."""

import json
from collections.abc import Sequence
from typing import Any

from continuo.managers.replies.format import CallFormat, TaggedArguments
from continuo.managers.replies.literals import type_of
from continuo.managers.replies.patterns import ANY, ID, KEY, NAME, fill

Call = tuple[str, dict[str, Any]]  # a tool's name, and the arguments


def write_calls(call_format: CallFormat, calls: Sequence[Call]) -> str:
    written = []
    for index, (name, arguments) in enumerate(calls):
        values = {NAME: name, ID: str(index), ANY: ""}
        syntax = call_format.arguments
        text = _tagged(syntax, list(arguments.items())) if syntax else _json(arguments)
        written.append(fill(call_format.head, values) + text + fill(call_format.tail, values))
    between = call_format.between
    if between is None:
        between = call_format.end + call_format.begin
    return call_format.begin + between.join(written) + call_format.end


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _tagged(syntax: TaggedArguments, members: list[tuple[str, Any]]) -> str:
    return syntax.between.join(write_argument(syntax, key, value) for key, value in members)


def write_argument(syntax: TaggedArguments, key: str, value: Any) -> str:
    kind = type_of(_json(value))
    form = next((form for form in syntax.forms if kind in form.types), syntax.forms[0])
    if not form.nests:
        text = value if kind == "string" and not syntax.quote else write_literal(syntax, value)
    elif kind == "array":
        text = _tagged(syntax, [(syntax.item_key, item) for item in value])
    else:
        text = _tagged(syntax, list(value.items()))
    return fill(form.before, {KEY: key}) + text + fill(form.after, {KEY: key})


def write_literal(syntax: TaggedArguments, value: Any) -> str:
    """Returns a value as it stands in an argument, unless that is bare text or nests."""
    if syntax.python_constants and (value is None or isinstance(value, bool)):
        return repr(value)
    if not syntax.has_own_literals:
        return _json(value)
    match value:
        case str():
            return syntax.quote + value + syntax.quote
        case list():
            return f"[{','.join(write_literal(syntax, item) for item in value)}]"
        case dict():
            return f"{{{','.join(f'{key}:{write_literal(syntax, item)}' for key, item in value.items())}}}"
    return _json(value)
