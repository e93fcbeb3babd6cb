"""Chooses a model's reply format, from its chat template, its response template and the settings."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from continuo.managers.replies.derive_calls import derive_calls, written_calls
from continuo.managers.replies.derive_turn import derive_turn
from continuo.managers.replies.format import CallFormat, ExpectedReply, Reasoning, ReplyFormat, ValueTypes
from continuo.managers.replies.known import FAMILIES, FAMILY_ALIASES, REASONING_FAMILIES, THINK
from continuo.managers.replies.parser import ReplyParser
from continuo.managers.replies.patterns import has_marker, is_distinctive, trigger, visible_atoms
from continuo.managers.replies.probes import KEYS, NAMES, Probes
from continuo.managers.replies.response_template import from_response_template

_ARGUMENTS = dict(zip(KEYS, ("42", 42, ["a b", True]), strict=True))
_TYPES = ValueTypes(properties={KEYS[0]: ValueTypes(("string",))})
_THINKING_TAG = re.compile(r"</([\w:|]*think[\w:|]*)>")


class FormatSources(NamedTuple):
    template: str  # its source
    response_template: Any
    added_tokens: Collection[str]
    eos_tokens: Collection[str] = ()
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"


def select_format(probes: Probes, sources: FormatSources) -> ReplyFormat:
    """Returns the format of a model's replies. It has no calls if the template has tools and nothing tells how."""
    turn = derive_turn(probes)
    declared = from_response_template(sources.response_template)
    sample = written_calls(probes, turn, [(NAMES[0], _ARGUMENTS)])
    derived = [call for call in [derive_calls(probes, turn)] if call and _reads([call], sample)]
    # A family that reads the template's call is the model's own, and knows its other ways to write one.
    family = next((family for family in _families_for(sample) if _reads(family.calls, sample)), ReplyFormat())
    calls = [*derived, *family.calls] or [*declared.calls] or _mentioned_calls(probes, sources)
    named = FAMILIES.get(FAMILY_ALIASES.get(sources.tool_parser, sources.tool_parser), ReplyFormat())
    is_same_family = any(_trigger(own) == _trigger(other) for own in derived for other in named.calls)
    calls = [*calls, *named.calls] if is_same_family else [*named.calls, *calls]

    found = next((own for own in (turn.format, declared, named, family) if own.reasoning), None)
    reasoning = _reasoning(found or _mentioned_reasoning(sources.template), sources.reasoning_parser)
    formats = (turn.format, declared, named, family, reasoning)
    turn_end = _before_eos(turn.format.turn_end, sources)
    return ReplyFormat(
        reasoning=reasoning.reasoning,
        text_openings=tuple(dict.fromkeys(opening for own in formats for opening in own.text_openings)),
        turn_end=turn_end if has_marker(turn_end) else "",
        calls=tuple(replace(call, end=_before_eos(call.end, sources)) for call in _distinct(calls)),
    )


def _before_eos(text: str, sources: FormatSources) -> str:
    for token in sources.eos_tokens:
        text = text.partition(token)[0]
    return text.rstrip()


def _families_for(sample: str) -> list[ReplyFormat]:
    """Returns the families in which a call begins as `sample` does. Granite and xLAM only borrow Hermes' tag."""
    text = sample.lstrip()
    fitting = [family for family in FAMILIES.values() if any(text.startswith(_trigger(c)) for c in family.calls)]
    return sorted(fitting, key=lambda family: not text.startswith(_trigger(family.calls[0])))


def _trigger(call: CallFormat) -> str:
    return trigger(call.start)


def _reads(calls: Iterable[CallFormat], sample: str) -> bool:
    """Returns whether these formats find the probe's call, and its arguments, at the start of `sample`."""
    parser = ReplyParser(ExpectedReply(format=ReplyFormat(calls=tuple(calls)), tools={NAMES[0]: _TYPES}))
    parts = parser.feed(sample, is_last=True)
    return parts[:2] == [("call", NAMES[0]), ("arguments", json.dumps(_ARGUMENTS))]


def _mentioned_calls(probes: Probes, sources: FormatSources) -> list[CallFormat]:
    """Returns the family whose marker the template mentions. One that has no tools is taught Hermes' format."""
    places = [sources.template, sources.added_tokens] if probes.shows_tools else [sources.template]
    for place in places:
        for family in FAMILIES.values():
            own = next((call for call in family.calls if is_distinctive(call.start)), None)
            if own and has_marker(_trigger(own)) and _trigger(own) in place:
                return sorted(family.calls, key=lambda call: not _has_markers(call, sources))
    if "ipython" in sources.template:  # Llama's role for a tool's result
        return [*FAMILIES["llama3_json"].calls]
    return [] if probes.shows_tools else [*FAMILIES["hermes"].calls]


def _has_markers(call: CallFormat, sources: FormatSources) -> bool:
    """Returns whether a head has markers of its own, all of which the template mentions."""
    markers = [atom for atom in visible_atoms(call.head) if has_marker(atom)]
    return bool(markers) and all(marker in sources.template for marker in markers)


def _mentioned_reasoning(template: str) -> ReplyFormat:
    """Returns the reasoning whose tags a template has, though it renders none from the history."""
    if "<think>" in template:
        return THINK
    if tag := _THINKING_TAG.search(template):
        return ReplyFormat(reasoning=Reasoning(f"<{tag[1]}>", tag[0]))
    for family in REASONING_FAMILIES.values():
        if family.reasoning and trigger(family.reasoning.opening) in template and has_marker(family.reasoning.closing):
            return family
    return ReplyFormat()


def _reasoning(found: ReplyFormat, setting: str) -> ReplyFormat:
    """Applies --reasoning-parser. A name with no tags of its own means the template's, or else `<think>`."""
    if setting == "auto":
        return found
    if setting == "none":
        return ReplyFormat()
    named = REASONING_FAMILIES.get(setting)
    if named and named.reasoning and not has_marker(named.reasoning.closing) and found.reasoning:
        return found  # Granite's later models have tags in place of its phrases
    return named or (found if found.reasoning else THINK)


def _distinct(calls: list[CallFormat]) -> tuple[CallFormat, ...]:
    """Leaves out a format that begins as an earlier one does, but for white space."""
    distinct: dict[tuple[str, ...], CallFormat] = {}
    for call in calls:
        first_argument = call.arguments.forms[0].before if call.arguments else "{"
        identity = visible_atoms(call.start + first_argument)
        earlier = distinct.setdefault(identity, call)
        if earlier.between is None:  # a model may write more calls than its template takes
            distinct[identity] = replace(earlier, between=call.between)
    return tuple(distinct.values())
