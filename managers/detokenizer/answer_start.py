"""Finds where a reply's answer begins, since stop strings do not apply to the reasoning before it."""

from continuo.managers.replies.format import ExpectedReply
from continuo.managers.replies.parser import ReplyParser


class AnswerStart:
    def __init__(self, expected: ExpectedReply) -> None:
        self._parser = ReplyParser(expected)
        self._undecided = ""
        self._num_released = 0

    @property
    def is_found(self) -> bool:
        return self._parser.has_answer_begun

    def split(self, text: str, is_last: bool = False) -> tuple[str, str]:
        """Adds text, and returns what is now known to come before the answer, and what is known to be of it."""
        self._parser.feed(text, is_last)
        self._undecided += text
        length = self._parser.answer_offset - self._num_released
        self._num_released += length
        before, self._undecided = self._undecided[:length], self._undecided[length:]
        return before, self._undecided if self.is_found else ""
