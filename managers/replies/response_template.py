"""Reads a checkpoint's `response_template`, which describes its replies to transformers' `parse_response`.

That has regular expressions where a format has patterns. One that is more than a fixed text with a name or a key in it
cannot drive a grammar, and its field is left to the chat template.
"""

import re
from typing import Any

from continuo.managers.replies.format import ArgumentForm, CallFormat, Reasoning, ReplyFormat, TaggedArguments
from continuo.managers.replies.known import OBJECT_HEAD, json_list_format, python_format

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_GROUP = r"\(\?P<(?P<group>name|key|value)>(?:[^()\\]|\\.)*\)"
_PIECE = re.compile(rf"{_GROUP}|(?P<space>\\s[*+]\??|\\n[*?])|\\(?P<escaped>[^\w]|n)|(?P<plain>[^\\()\[\]{{}}|*+?.^$])")


def from_response_template(template: Any) -> ReplyFormat:
    fields = template.get("fields") if isinstance(template, dict) else None
    if not isinstance(fields, dict):
        return ReplyFormat()
    reasoning = None
    for name in _REASONING_FIELDS:
        opening, closing = _anchors(fields.get(name))
        if opening and closing:
            reasoning = Reasoning(opening, closing)
    text_opening, _ = _anchors(fields.get("content"))
    call = _call_format(fields.get("tool_calls"))
    return ReplyFormat(
        reasoning=reasoning, text_openings=(text_opening,) if text_opening else (), calls=(call,) if call else ()
    )


def _call_format(field: Any) -> CallFormat | None:
    opening, closing = _anchors(field)
    if not opening or closing is None:
        return None
    match field.get("content"), field.get("content_args") or {}, "{name}" in opening:
        case "json", {"string_delims": [[str(quote), _]]}, True:
            arguments = TaggedArguments(forms=(ArgumentForm("{key}:"),), between=",", quote=quote)
            return CallFormat(head=opening + "{", arguments=arguments, tail="}" + closing)
        case "json", _, True:
            return CallFormat(head=opening, tail=closing)
        case "json", _, False if field.get("transform_each"):
            return json_list_format(opening, closing)
        case "json", _, False:
            return CallFormat(head=opening + OBJECT_HEAD, tail="}" + closing)
        case "python-call-list", _, False:
            return python_format(opening + "[", "]" + closing)
        case "xml-inline", {"tag_pattern": str(regex)}, True:
            before, _, after = (_as_pattern(regex) or "").partition("{value}")
            if "{key}" in before and after.strip():
                return CallFormat(
                    head=opening, arguments=TaggedArguments(forms=(ArgumentForm(before, after),)), tail=closing
                )
    return None


def _anchors(field: Any) -> tuple[str | None, str | None]:
    """Returns the patterns that open and close a field. An absent one is empty, and one that is too rich is None."""
    if not isinstance(field, dict):
        return None, None
    return _anchor(field, "open"), _anchor(field, "close")


def _anchor(field: dict[str, Any], side: str) -> str | None:
    match field.get(side), field.get(f"{side}_pattern"):
        case (str(text), _) | ([str(text), *_], _):
            return text
        case None, str(regex):
            pattern = _as_pattern(regex)
            return pattern and pattern.strip("\n")
    return ""


def _as_pattern(regex: str) -> str | None:
    """Returns the pattern that a simple regular expression matches. Optional white space becomes a newline."""
    pieces = []
    at = 0
    while found := _PIECE.match(regex, at):
        at = found.end()
        if found["group"]:
            pieces.append(f"{{{found['group']}}}")
        elif found["space"] or found["escaped"] == "n":
            pieces.append("\n")
        else:
            pieces.append(found["escaped"] or found["plain"])
    return "".join(pieces) if at == len(regex) else None
