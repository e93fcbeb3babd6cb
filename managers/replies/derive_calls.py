"""Derives how a template writes tool calls, by comparing turns that differ in their calls and arguments."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from continuo.managers.replies.derive_turn import TurnFormat
from continuo.managers.replies.format import JSON_TYPES, ArgumentForm, CallFormat, TaggedArguments
from continuo.managers.replies.patterns import (
    ID,
    KEY,
    NAME,
    SPACE,
    atoms,
    common_prefix,
    common_suffix,
    split_after_marker,
    split_before_marker,
)
from continuo.managers.replies.probes import CALL_IDS, KEYS, NAMES, Probes
from continuo.managers.replies.writer import Call

_VALUE = "probe_value"
_MARKUP_VALUE = f"{_VALUE}<\n{_VALUE}"  # some templates wrap such a string in more markup
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"\{{key\}}"\s*:\s*"{_VALUE}"\s*\}}')
# A value of each type, and the pattern of its text.
_SAMPLES: list[tuple[str, Any, str]] = [
    ("string", _MARKUP_VALUE, _MARKUP_VALUE),
    ("integer", 73519, "73519"),
    ("number", 7351.875, r"7351\.875"),
    ("boolean", False, '(?<!["\\w])[Ff]alse'),
    ("null", None, '(?<!["\\w])(?:null|None)'),
    ("array", [73519], r"\[\s*73519\s*\]"),
    ("object", {KEYS[1]: 73519}, r"\{\s*[\"']?\{key\}[\"']?\s*:\s*73519\s*\}"),
]


class _UnknownFormatError(Exception):
    pass


def derive_calls(probes: Probes, turn: TurnFormat) -> CallFormat | None:
    """Returns the format that the template's calls appear to have. The caller checks that it reads them back."""
    try:
        return _CallDerivation(probes, turn).derive()
    except _UnknownFormatError:
        return None


def written_calls(probes: Probes, turn: TurnFormat, calls: Sequence[Call]) -> str:
    """Returns the text that the template has for calls, from where a model would begin it. It is empty if none."""
    text = probes.turn(calls=calls) or ""
    shared = common_prefix(text, turn.before_answer)
    if turn.format.text_openings and shared != turn.before_answer:  # a call may begin as the answer's opening does
        shared = common_prefix(shared, turn.before_answer.removesuffix(turn.format.text_openings[0]))
    text = text.removeprefix(shared)
    if reasoning := turn.format.reasoning:  # some templates write an empty one
        for marker in (reasoning.opening, reasoning.closing):
            if text.lstrip(SPACE).startswith(marker):
                text = text.lstrip(SPACE).removeprefix(marker)
    return text.lstrip("\n")


class _CallDerivation:
    def __init__(self, probes: Probes, turn: TurnFormat) -> None:
        self._probes = probes
        self._turn = turn

    def derive(self) -> CallFormat:
        one = self._sample({KEYS[0]: _VALUE})
        syntax = None
        if found := _JSON_ARGUMENTS.search(one):
            arguments = found[0]
        else:
            syntax, arguments = self._tagged(one)
        before, _, after = one.partition(arguments)
        if NAME not in before:
            raise _UnknownFormatError
        two = self._sample({KEYS[0]: _VALUE}, {KEYS[0]: _VALUE}).split(arguments)
        if len(two) != 3:
            tail, end = split_after_marker(after) if syntax else split_before_marker(after)
            return CallFormat(head=before, arguments=syntax, tail=tail, between=None, end=end)
        tail = common_prefix(two[1], after)
        head = common_suffix(before, two[1].removeprefix(tail))
        tail = tail.rstrip(SPACE)  # a model may end its turn right after the last marker
        return CallFormat(
            begin=before.removesuffix(head),
            head=head,
            arguments=syntax,
            tail=tail,
            between=two[1].removeprefix(tail).removesuffix(head),
            end=two[2].removeprefix(tail),
        )

    def _sample(self, *arguments: dict[str, Any]) -> str:
        """Returns the text of a call for each of `arguments`, with placeholders for names, keys, ids and indices."""
        text = written_calls(self._probes, self._turn, list(zip(NAMES, arguments, strict=False)))
        for placeholder, words in ((NAME, NAMES), (KEY, KEYS), (ID, CALL_IDS)):
            text = re.sub("|".join(words), placeholder, text)
        return "".join(ID if atom in ("0", "1", "2") else atom for atom in atoms(text))

    def _tagged(self, one: str) -> tuple[TaggedArguments, str]:
        """Returns the syntax of the arguments, and the text of the one argument in `one`."""
        before, value, after = one.partition(_VALUE)
        two = self._sample({KEYS[0]: _VALUE, KEYS[1]: _VALUE}).split(_VALUE)
        if not value or KEY not in before or len(two) != 3:
            raise _UnknownFormatError
        # The call with no arguments shows where they begin and end. A template may write it in another way.
        none = self._sample({})
        call_start = common_prefix(before, none)
        call_end = common_suffix(after, none.removeprefix(call_start))
        opening = before.removeprefix(call_start)
        if not two[1].endswith(opening):
            opening = common_suffix(before, two[1])
            call_start = before.removesuffix(opening)
        closing = common_prefix(after.removesuffix(call_end), two[1].removesuffix(opening))
        between = two[1].removesuffix(opening).removeprefix(closing)
        if KEY not in opening:
            raise _UnknownFormatError
        syntax = self._syntax(ArgumentForm(opening, closing), call_start, after.removeprefix(closing))
        return replace(syntax, between=between), opening + _VALUE + closing

    def _syntax(self, string: ArgumentForm, call_start: str, call_end: str) -> TaggedArguments:
        """Finds the form of each type of value. `string` is that of a plain string, with any quotes."""

        def argument(value: Any) -> str:
            return self._sample({KEYS[0]: value}).removeprefix(call_start).removesuffix(call_end)

        texts = {kind: argument(value) for kind, value, _ in _SAMPLES}
        around = {kind: re.split(pattern, texts[kind]) for kind, _, pattern in _SAMPLES}
        number = around["integer"]
        if len(number) != 2:
            raise _UnknownFormatError
        quote = string.before.removeprefix(number[0])
        sorts_keys = self._sample({KEYS[1]: 73519, KEYS[0]: _VALUE}).partition(_VALUE)[2].count("73519") == 1
        syntax = TaggedArguments(forms=(), python_constants="False" in texts["boolean"], sorts_keys=sorts_keys)
        if quote and string.after == quote + number[1]:
            return replace(syntax, forms=(ArgumentForm(number[0], number[1]),), quote=quote)
        if not string.after.strip(SPACE):
            raise _UnknownFormatError

        types: dict[tuple[str, str], list[str]] = {(string.before, string.after): ["string"]}
        nested = []
        item_key = ""
        for kind, _, _ in _SAMPLES:
            sides = around[kind]
            if len(sides) == 2:
                types.setdefault((sides[0], sides[1]), []).append(kind)
            elif kind in ("array", "object"):
                form, key = _nested_form(texts[kind], kind, number)
                nested.append(form)
                item_key = key if kind == "array" else item_key
            else:
                types.setdefault((number[0], number[1]), []).append(kind)
        forms = [ArgumentForm(*sides, _in_order(kinds)) for sides, kinds in types.items()]
        return replace(syntax, forms=(*forms, *nested), item_key=item_key)


def _nested_form(text: str, kind: str, number: list[str]) -> tuple[ArgumentForm, str]:
    """Returns the form of an array or an object whose one member is written as an argument, and that member's key."""
    before, after = (re.escape(side).replace(re.escape(KEY), r"(\{key\}|\w+)") for side in number)
    found = re.fullmatch(f"(.+){before}73519{after}(.+)", text, re.DOTALL)
    if not found:
        raise _UnknownFormatError
    return ArgumentForm(found[1], found.groups()[-1], (kind,), nests=True), found[2]


def _in_order(kinds: list[str]) -> tuple[str, ...]:
    return tuple(kind for kind in JSON_TYPES if kind in kinds)
