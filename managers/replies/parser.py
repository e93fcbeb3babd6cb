"""Divides a reply's text, as it streams, into reasoning, an answer and tool calls.

The parser is one generator over a `Scanner`, so its parts do not depend on where the text was cut.
What looks like a call and turns out to be none is kept, as text.
"""

import re
from typing import NamedTuple

from continuo.managers.replies.calls import CallReader, Emit, PartKind
from continuo.managers.replies.format import CallFormat, ExpectedReply
from continuo.managers.replies.patterns import (
    SPACE,
    has_marker,
    is_distinctive,
    split_after_marker,
    trigger,
    visible_atoms,
)
from continuo.managers.replies.scanner import Scanner, Waiting, run_without

_NEWLINES = re.compile(r"\n*")


class Part(NamedTuple):
    kind: PartKind
    text: str


class ReplyParser:
    """The streaming parser of one reply."""

    def __init__(self, expected: ExpectedReply) -> None:
        self._expected = expected
        self._format = expected.format
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._spaces = ""  # held back, because a marker after them would make them layout
        self._num_calls = 0
        self._has_text = False
        self._marked_calls = [call for call in self._format.calls if is_distinctive(call.start)]
        reasoning = self._format.reasoning
        # Where the answer is a message of its own, what closes the reasoning closes any message.
        self._separator = reasoning.closing if reasoning and self._format.text_openings else ""
        patterns = [self._format.turn_end, *expected.hidden, *(call.start for call in self._marked_calls)]
        self._plain_text = _run_before([*patterns, self._separator])
        self._plain_reasoning = _run_before([*patterns, reasoning.closing if reasoning else ""])
        self.is_reasoning = expected.begins_reasoning
        self.has_unfinished_call = False
        self.decided = 0  # the text before this offset is the answer's, or is known not to be
        self.answer_spans: list[tuple[int, int]] = []  # where the answer is, among what the last `feed` decided
        self._parsing = self._parse()

    def feed(self, text: str, is_last: bool = False, is_cut: bool = False) -> list[Part]:
        """Adds text, and returns the parts that have now been decided. `is_cut` says that the model was not done."""
        self._scanner.text += text
        self._scanner.has_ended = is_last
        self._scanner.is_cut = is_cut
        self.answer_spans = []
        next(self._parsing, None)
        parts = self._parts
        self._parts = []
        return parts

    def _parse(self) -> Waiting[None]:
        if not self._expected.begins_text:
            yield from self._message_start()
        while (yield from self._text()):
            self._spaces = "\n" if self._has_text else ""
            yield from self._message_start()
        if not self._num_calls:
            self._emit("text", self._spaces)

    def _message_start(self) -> Waiting[None]:
        """Reads what may stand only at the start of a reply or of one of its messages."""
        scanner = self._scanner
        reasoning = self._format.reasoning
        if reasoning:
            is_opened = (yield from scanner.match(reasoning.opening)) is not None
            if is_opened or self.is_reasoning:
                yield from self._reasoning(reasoning.closing)
                yield from scanner.take_run(_NEWLINES)
        for opening in self._format.text_openings:
            if (yield from scanner.match(opening)) is not None:
                yield from scanner.take(opening[len(opening.rstrip(SPACE)) :])
                return
        if not (yield from self._take_cut_header()):
            yield from self._calls([call for call in self._format.calls if call not in self._marked_calls])

    def _take_cut_header(self) -> Waiting[bool]:
        """Reads a message's header, if the reply is cut off inside it."""
        scanner = self._scanner
        start = scanner.at
        for opening in self._format.text_openings[:1]:
            first, last = visible_atoms(opening)[0], visible_atoms(opening)[-1]
            if first != last and (yield from scanner.match(first)) is not None:
                is_whole = yield from scanner.skip_to(last)
                if not is_whole and not (yield from scanner.peek()) and scanner.is_cut:
                    return True
        scanner.at = start
        return False

    def _reasoning(self, closing: str) -> Waiting[None]:
        scanner = self._scanner
        self.is_reasoning = True
        spaces_of_text = self._spaces
        self._spaces = ""
        yield from scanner.take_spaces()
        while (yield from self._pass_plain("reasoning", self._plain_reasoning)):
            if (yield from self._take_marker(closing)) or (yield from self._take_turn_end()):
                break
            if not (yield from self._final_calls(closing)):
                yield from self._pass_one("reasoning")
        self.is_reasoning = False
        self._spaces = spaces_of_text

    def _final_calls(self, closing: str) -> Waiting[bool]:
        """Reads calls inside the reasoning. They count if the reply ends with them; otherwise they are only a draft."""
        scanner = self._scanner
        start = scanner.at
        held: list[Part] = []
        reader = yield from self._read_calls(self._marked_calls, lambda *part: held.append(Part(*part)), streams=False)
        if reader is None:
            return False
        end = max(scanner.at, reader.failed_at)
        closed_at = scanner.text.find(trigger(closing), start, end)  # a broken call may run on over the closing
        if reader.num_calls and not reader.is_unfinished and closed_at < 0:
            yield from scanner.match(closing)
            if (yield from self._take_turn_end()) or ((yield from scanner.is_at_end()) and not scanner.is_cut):
                for part in held:
                    self._emit(*part)
                return True
        scanner.at = start
        self._pass_to(closed_at if closed_at > start else end, "reasoning")
        return True

    def _text(self) -> Waiting[bool]:
        """Reads text and calls, and returns whether another message follows."""
        scanner = self._scanner
        while (yield from self._pass_plain("text", self._plain_text)):
            if (yield from self._calls(self._marked_calls)):
                continue
            if self._separator and (yield from self._take_marker(self._separator)):
                return True
            if (yield from self._take_turn_end()):
                self._spaces = ""
                scanner.at = len(scanner.text)
            else:
                yield from self._pass_one("text")
        return False

    def _calls(self, formats: list[CallFormat]) -> Waiting[bool]:
        """Reads calls, or passes on a malformed one as text. Returns whether it read anything."""
        reader = yield from self._read_calls(formats, self._emit, self._expected.streams_calls)
        if reader is None:
            return False
        if reader.num_calls:
            self.has_unfinished_call |= reader.is_unfinished
            yield from self._scanner.take_spaces()
            self._spaces = "\n"  # or text before the calls and text after them would run together
        elif formats is self._marked_calls:
            self._pass_to(reader.failed_at, "text")  # so that no text is tried twice
        return True

    def _read_calls(self, formats: list[CallFormat], emit: Emit, streams: bool) -> Waiting[CallReader | None]:
        """Returns the first format's reader that finds a call, or else the one that got furthest, if any began."""
        furthest = None
        for call in formats:
            pattern = call.start
            if is_distinctive(pattern) and not (yield from self._scanner.sees(trigger(pattern))):
                continue
            reader = CallReader(self._scanner, call, self._expected, emit, streams)
            yield from reader.read()
            if reader.num_calls:
                return reader
            if reader.failed_at > (furthest.failed_at if furthest else 0):
                furthest = reader
        return furthest

    def _take_marker(self, pattern: str) -> Waiting[bool]:
        """Reads a pattern, or a start of it with which the text ends."""
        scanner = self._scanner
        if not (yield from scanner.sees(trigger(pattern))):
            return False
        start = scanner.at
        num_atoms = yield from scanner.match_start(pattern)
        if num_atoms == len(visible_atoms(pattern)):
            return True
        if has_marker(scanner.text[start : scanner.at]) and (yield from scanner.is_at_end()):
            return True
        scanner.at = start
        return False

    def _take_turn_end(self) -> Waiting[bool]:
        """Reads the turn's end, or a start of it, if the text ends there."""
        scanner = self._scanner
        start = scanner.at
        first, _ = split_after_marker(self._format.turn_end)
        if has_marker(first) and (yield from scanner.sees_match(first)):
            yield from scanner.match_start(self._format.turn_end)
            if (yield from scanner.is_at_end()):
                return True
        scanner.at = start
        return False

    def _pass_plain(self, kind: PartKind, plain: re.Pattern[str]) -> Waiting[bool]:
        """Emits text up to a character that may begin a marker. Returns False at the end."""
        scanner = self._scanner
        while True:
            scanner.drop_read_text()
            self.decided = scanner.offset
            if not (yield from scanner.peek()):
                return False
            text = scanner.take_available(plain)
            if not text:
                return True
            self._emit_spaced(kind, text, len(text))

    def _pass_one(self, kind: PartKind) -> Waiting[None]:
        """Emits one character, or skips a hidden token."""
        for token in self._expected.hidden:
            if (yield from self._scanner.take(token)):
                return
        self._emit_spaced(kind, self._scanner.advance(), 1)

    def _pass_to(self, end: int, kind: PartKind) -> None:
        length = end - self._scanner.at
        text = self._scanner.advance(length)
        for token in self._expected.hidden:
            text = text.replace(token, "")
        self._emit_spaced(kind, text, length)

    def _emit_spaced(self, kind: PartKind, text: str, num_read: int) -> None:
        """Emits the text of the last `num_read` characters, but holds back its trailing spaces until more follows."""
        self.decided = self._scanner.offset
        if kind == "text":
            self.answer_spans.append((self.decided - num_read, self.decided))
        stripped = text.rstrip(SPACE)
        if stripped:
            self._emit(kind, self._spaces + stripped)
            self._spaces = ""
        self._spaces += text[len(stripped) :]

    def _emit(self, kind: PartKind, text: str) -> None:
        self._num_calls += kind == "call"
        if kind == "arguments":
            self.decided = self._scanner.offset
        if not text or (kind in ("call", "arguments") and self._num_calls > 1 and not self._expected.parallel_calls):
            return
        if kind == "text" and self._expected.has_only_calls:  # it is part of a call that was cut short
            return
        self._has_text |= kind == "text"
        if kind != "call" and self._parts and self._parts[-1].kind == kind:
            text = self._parts.pop().text + text
        self._parts.append(Part(kind, text))


def _run_before(patterns: list[str]) -> re.Pattern[str]:
    """Returns the pattern of a run of text in which none of these patterns begins."""
    return run_without("".join(sorted({pattern.lstrip(SPACE)[:1] for pattern in patterns})))
