"""Builds one grammar for a whole reply: free reasoning, and then a constrained answer or tool calls."""

import json
import re
from collections.abc import Mapping
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.managers.chat.formats import TOOL_FORMATS
from continuo.managers.chat.tools import Toolbox
from continuo.managers.messages import ReplyFormat
from continuo.managers.structured.constraints import Grammar, json_grammar, literal

_ANY_TEXT = "/(?s:.*)/"


class ReplyGrammar:
    """Writes the Lark rules of a reply, for one tokenizer."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that llguidance takes for special tokens, which no literal can match."""
        self._marker_ids = marker_ids

    def build(self, reply: ReplyFormat, tools: Toolbox | None, answer: Grammar | None) -> list[Grammar]:
        """Returns the reply's grammar followed by those that it refers to, or none if the reply is free.

        Each tool's parameters must be an object's schema.
        """
        if answer is None and not (tools and tools.is_enforced):
            return []
        rules = []
        others = []
        alternatives = []
        if answer is not None and not (tools and tools.is_required):
            others.append(answer | {"name": "answer"})
            alternatives.append("@answer")
        if tools:
            for index, function in enumerate(tools.callable):
                others.append(arguments_grammar(function) | {"name": f"f{index}"})
            rules += self._call_rules(reply, tools)
            alternatives.append("calls")
            if answer is None and not tools.is_required:
                rules += self._prose_rules(reply)
                alternatives.append("prose")
        start = "reply"
        if reply.reasoning_tags:
            opening, closing = reply.reasoning_tags
            rules += [self._text_through("thought", closing), r"GAP: /\n{1,2}/"]
            thinking = "thought GAP?"
            start = f"{thinking} reply" if reply.begins_reasoning else f"({self._text(opening)} {thinking})? reply"
        lines = [f"start: {start}", f"reply: {' | '.join(alternatives)}", *rules]
        return [{"lark_grammar": "\n".join(lines)}, *others]

    def _call_rules(self, reply: ReplyFormat, tools: Toolbox) -> list[str]:
        form = TOOL_FORMATS[reply.tool_format or ""]
        calls = (
            f"{self._text(form.before_name + function['name'] + form.before_arguments)} @f{index}"
            for index, function in enumerate(tools.callable)
        )
        more = f"({self._text(form.between)} call)*" if tools.is_parallel else ""
        return [
            f"call: ({' | '.join(calls)}) {self._text(form.after_arguments)}",
            f"listed: call {more} {self._text(form.end)}",
            f"calls: {self._text(form.begin)} listed",
        ]

    def _prose_rules(self, reply: ReplyFormat) -> list[str]:
        """Returns the rules for text in which the parser will find no call and no reasoning, and then perhaps calls."""
        form = TOOL_FORMATS[reply.tool_format or ""]
        beginnings = []  # that prose must not have
        if form.may_be_bare:
            beginnings.append(r"\{")
        if reply.reasoning_tags:
            beginnings.append(_pattern(reply.reasoning_tags[0]))
        excluded = [f"(?s:.*){_pattern(opener)}(?s:.*)" for opener in form.openers]
        excluded += [rf"\s*{beginning}(?s:.*)" for beginning in beginnings]
        rules = ["PROSE: /(?s:.+)/ & " + " & ".join(f"~/{pattern}/" for pattern in excluded)]
        opener = form.openers[0]
        rest = self._text(form.begin.removeprefix(opener))
        return [*rules, self._text_through("lead", opener, "PROSE"), f"prose: PROSE | lead {rest} listed"]

    def _text_through(self, rule: str, marker: str, text: str = _ANY_TEXT) -> str:
        """Returns a rule that matches `text` up to and including the first `marker`."""
        if marker in self._marker_ids:
            if text == _ANY_TEXT:  # or the model could spell the marker out, which the parser would take for it
                text = f"BEFORE_{rule.upper()}"
                spelled = f"{text}: /(?s:.+)/ & ~/(?s:.*){_pattern(marker)}(?s:.*)/"
                return f"{rule}: {text}? {self._text(marker)}\n{spelled}"
            return f"{rule}: {text} {self._text(marker)}"
        return f"{rule}[lazy]: {text} {literal(marker)}"

    def _text(self, text: str) -> str:
        """Returns Lark for a fixed text: token ids for the markers in it, and literals for the rest."""
        ids = self._marker_ids
        parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts if part)


def _pattern(text: str) -> str:
    """Escapes a text for a regex in Lark."""
    return "".join(char if char.isalnum() else f"\\x{ord(char):02x}" for char in text)


def arguments_grammar(function: dict[str, Any]) -> Grammar:
    try:
        return json_grammar(function["parameters"])
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"the parameters of {function['name']!r} cannot be used: {error}", "tools") from None


def serialized(grammars: list[Grammar]) -> str:
    return json.dumps({"grammars": grammars}, ensure_ascii=False, separators=(",", ":"))
