"""Derives how a template marks reasoning and the answer, by comparing turns with and without them."""

import re
from typing import NamedTuple

from continuo.managers.replies.format import Reasoning, ReplyFormat
from continuo.managers.replies.patterns import (
    SPACE,
    atoms,
    begins_with_marker,
    common_prefix,
    common_suffix,
    has_marker,
    split_after_marker,
    trigger,
)
from continuo.managers.replies.probes import ANSWER, NAMES, THOUGHT, Probes


class TurnFormat(NamedTuple):
    format: ReplyFormat  # with no calls
    before_answer: str  # in a turn with no reasoning, from the user's question on


def derive_turn(probes: Probes) -> TurnFormat:
    before_answer, answer, turn_end = (probes.turn(ANSWER) or "").partition(ANSWER)
    # A template may switch thinking off by adding to the user's message.
    prompts = [prompt for prompt in probes.prompts() if common_prefix(prompt, before_answer)]
    if not answer or not prompts:
        return TurnFormat(ReplyFormat(turn_end=turn_end), before_answer)
    before_thought, then_answer = _around_thought(probes.turn(ANSWER, THOUGHT), ANSWER)
    before_calls_thought, then_call = _around_thought(probes.turn("", THOUGHT, [(NAMES[0], {})]), NAMES[0])
    if then_answer is None:
        before_thought = before_calls_thought
    header = common_prefix(before_answer, *prompts, *filter(None, [before_thought]))
    lead = before_answer.removeprefix(header)  # an empty reasoning, the answer's opening, or both
    reasoning = None
    text_opening = lead
    if then_answer is not None or then_call is not None:
        closing, text_opening = _closing(lead, then_answer, then_call)
        opening = _opening(header, before_thought, prompts, closing)
        if has_marker(closing) and opening.strip(SPACE):
            reasoning = Reasoning(opening.strip("\n"), closing.strip(SPACE))
    is_in_prompt = any(lead.strip(SPACE) in prompt for prompt in prompts)
    if not text_opening.strip(SPACE) or (not reasoning and (is_in_prompt or "think" in lead.lower())):
        text_opening = ""
    text_openings = (text_opening.lstrip("\n"),) if text_opening else ()
    return TurnFormat(ReplyFormat(reasoning=reasoning, text_openings=text_openings, turn_end=turn_end), before_answer)


def _around_thought(turn: str | None, following: str) -> tuple[str, str | None]:
    """Returns a turn's text before its reasoning, and from there to `following`. The second is None if it has none."""
    before, thought, rest = (turn or "").partition(THOUGHT)
    between, found, _ = rest.partition(following)
    return (before, between) if thought and found else ("", None)


def _closing(lead: str, then_answer: str | None, then_call: str | None) -> tuple[str, str]:
    """Divides the text after the reasoning into what closes that, and what opens the answer."""
    if then_answer is None:
        closing, _ = split_after_marker(then_call or "")
        return closing, lead.rpartition(closing.strip(SPACE))[2]
    if trigger(then_answer) not in lead:
        text_opening = common_suffix(then_answer, lead)
        return then_answer.removesuffix(text_opening), text_opening
    # The turn with no reasoning has it closed too, so only a call shows where the closing ends.
    closing = common_prefix(then_answer, then_call) if then_call else then_answer
    if not has_marker(closing):
        closing = then_answer
    return closing, then_answer.removeprefix(closing)


def _opening(header: str, before_thought: str, prompts: list[str], closing: str) -> str:
    """Returns what opens the reasoning. Where every prompt has some of that, it is taken back from the header."""
    opening = before_thought.removeprefix(header)
    in_prompt = prompts[0].removeprefix(header)
    if not opening.strip(SPACE) and in_prompt.strip(SPACE) not in ("", closing.strip(SPACE)):
        return in_prompt
    if opening.strip(SPACE) and (begins_with_marker(opening) or not in_prompt.strip(SPACE)):
        return opening
    if tag := re.match(r"\s*</([^<>]+)>", closing):
        return f"<{tag[1]}>"
    earlier = atoms(header)
    while earlier and not begins_with_marker(opening):
        opening = earlier.pop() + opening
    return opening
