"""Collects the rules of a Lark grammar for llguidance."""

import functools
import json
import re
from collections.abc import Mapping

from continuo.managers.replies.patterns import ID, fill, split_after_marker, trigger
from continuo.managers.structured.constraints import Grammar, literal

ANY_TEXT = "/(?s:.*)/"
_CALL_ID = "/[A-Za-z0-9_-]{1,40}/"


class LarkRules:
    """Each method returns an expression that other rules can use. Equal definitions share one rule."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that llguidance takes for special tokens, which no literal can match."""
        self._marker_ids = marker_ids
        self._markers = _any_of(tuple(marker_ids))
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._others: dict[str, Grammar] = {}
        self._num_names = 0

    def grammars(self, start: str) -> list[Grammar]:
        """Returns the grammar, followed by those that it refers to."""
        return [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._others.values()]

    def new_name(self) -> str:
        """Returns the name for a rule that refers to itself, and is defined later."""
        self._num_names += 1
        return f"r{self._num_names}"

    def define(self, name: str, definition: str) -> None:
        self._lines.append(f"{name}: {definition.strip() or literal('')}")

    def rule(self, definition: str, options: str = "") -> str:
        if (definition, options) not in self._names:
            name = self._names[definition, options] = self.new_name()
            self.define(name + options, definition)
        return self._names[definition, options]

    def terminal(self, definition: str) -> str:
        if (definition, "terminal") not in self._names:
            name = self._names[definition, "terminal"] = self.new_name().upper()
            self.define(name, definition)
        return self._names[definition, "terminal"]

    def one_of(self, alternatives: list[str]) -> str:
        return self.rule(" | ".join(own.strip() or literal("") for own in dict.fromkeys(alternatives)))

    def other(self, grammar: Grammar) -> str:
        """Refers to another grammar, such as a JSON schema's."""
        named = self._others.setdefault(json.dumps(grammar), grammar | {"name": f"g{len(self._others)}"})
        return f"@{named['name']}"

    def text(self, pattern: str, values: Mapping[str, str] | None = None) -> str:
        """Matches a pattern whose placeholders, but for a call's id, are in `values`."""
        pieces = [self.fixed(fill(piece, values or {})) for piece in pattern.split(ID)]
        return f" {_CALL_ID} ".join(pieces)

    def fixed(self, text: str) -> str:
        """Matches a text: token ids for the markers in it, and literals for the rest.

        The lexer never goes back, so white space stands alone. Otherwise one literal could hide the start of two.
        """
        parts = [part for piece in self._markers.split(text) for part in re.split(r"([ \n])", piece) if part]
        return " ".join(
            f"<[{self._marker_ids[part]}]>" if part in self._marker_ids else literal(part) for part in parts
        )

    def through(self, text: str, pattern: str, values: Mapping[str, str] | None = None) -> str:
        """Matches what the terminal expression `text` does, and then a pattern whose start does not occur in that."""
        pattern = fill(pattern, values or {})
        stop = pattern[: pattern.index(trigger(pattern)) + len(trigger(pattern))] if pattern.strip() else pattern
        if len(stop.strip()) < 3:  # too short to be banned from a text
            stop = split_after_marker(pattern.partition("{")[0])[0]
        marker = self._markers.search(pattern)
        if marker and marker.start() < len(stop):
            # The model must not spell the marker out, which the parser would take for it.
            spelled = pattern[: marker.end()].strip()
            before = self.terminal(f"({text} & ~/(?s:.*){regex(spelled)}(?s:.*)/)")
            lead = pattern[: marker.start()]
            before = self.terminal(f"{before} {literal(lead)}") if lead else before
            return f"{before} {self.text(pattern[marker.start() :])}"
        if text != ANY_TEXT or stop != stop.strip():  # the parser needs no white space before the marker
            text = self.terminal(f"{text} & ~/(?s:.*){regex(stop.strip())}(?s:.*)/")
        return f"{self.rule(f'{text} {literal(stop)}', '[lazy]')} {self.text(pattern[len(stop) :])}"


@functools.lru_cache(16)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(markers, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})" if markers else "((?!))")


def regex(text: str) -> str:
    """Escapes a text for a regex in Lark."""
    return "".join(char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}" for char in text)
