"""Matches stop strings in a reply's answer alone, and not in its reasoning, its calls or its markup."""

from collections.abc import Sequence

from msgspec.structs import replace

from continuo.managers.detokenizer.stops import StopMatcher
from continuo.managers.replies.format import ExpectedReply
from continuo.managers.replies.parser import ReplyParser
from continuo.managers.replies.patterns import has_marker, visible_atoms


def reply_for_stops(reply: ExpectedReply, stops: Sequence[str]) -> ExpectedReply | None:
    """Returns what the detokenizer needs to find the answer. A stop with a format's marker is meant for that."""
    markers = {atom for stop in stops for atom in visible_atoms(stop) if has_marker(atom)}
    own = reply.format
    if not stops or any(marker in pattern for marker in markers for pattern in replace(own, calls=()).patterns):
        return None
    if any(marker in pattern for marker in markers for pattern in own.patterns):
        return replace(reply, format=replace(own, calls=()), hidden=())
    return reply


class AnswerStopMatcher:
    """Works as a `StopMatcher` does. It also holds text back until a parser has said what that is part of."""

    def __init__(self, stops: tuple[str, ...], include_stop: bool, expected: ExpectedReply) -> None:
        self._options = (stops, include_stop)
        self._matcher = StopMatcher(*self._options)
        self._parser = ReplyParser(expected)
        self._undecided = ""
        self._offset = 0  # of `_undecided`, in the whole text

    def feed(self, text: str, hidden: bool, may_stop: bool) -> tuple[str, str | None]:
        if hidden:
            is_in_answer = not (self._undecided or self._parser.is_reasoning)
            return self._matcher.feed(text, hidden, may_stop) if is_in_answer else ("", None)
        self._parser.feed(text)
        self._undecided += text
        return self._release_decided(may_stop)

    def finish(self, may_stop: bool) -> tuple[str, str | None]:
        self._parser.feed("", is_last=True, is_cut=True)
        released, stop = self._release_decided(may_stop)
        if stop is None:
            released += self._matcher.flush() + self._undecided
        return released, stop

    def _release_decided(self, may_stop: bool) -> tuple[str, str | None]:
        released = ""
        for start, end in self._parser.answer_spans:
            released += self._release_to(start)
            answer, stop = self._matcher.feed(self._take_to(end), False, may_stop)
            released += answer
            if stop is not None:
                return released, stop
        return released + self._release_to(self._parser.decided), None

    def _release_to(self, offset: int) -> str:
        """Releases text that is not the answer's. No stop string spans it."""
        if offset <= self._offset:
            return ""
        held = self._matcher.flush()
        self._matcher = StopMatcher(*self._options)
        return held + self._take_to(offset)

    def _take_to(self, offset: int) -> str:
        length = offset - self._offset
        taken, self._undecided = self._undecided[:length], self._undecided[length:]
        self._offset = offset
        return taken
