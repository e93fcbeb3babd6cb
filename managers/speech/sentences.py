"""Cuts text into sentences as it comes, so that each can be spoken before the next is written."""

import re

_LONGEST = 300  # characters; a synthesiser's time and memory grow faster than its text
_END = re.compile(r"""[.!?\u2026]+["'\u201d\u2019)\]]*\s|[\u3002\uff01\uff1f\n]""")
_NO_END = re.compile(r"(\b(Mr|Mrs|Ms|Dr|Prof|St|vs|e\.g|i\.e|[A-HJ-Z])|^\s*\d{1,2})\.\s$")  # or an item's number


class SentenceCutter:
    def __init__(self) -> None:
        self._rest = ""

    def feed(self, text: str, is_last: bool = False) -> list[str]:
        """The sentences that are now whole. Those with nothing to say are dropped."""
        self._rest, sentences = self._rest + text, []
        while end := self._next_end() or (len(self._rest) if is_last else 0):
            sentences.append(self._rest[:end].strip())
            self._rest = self._rest[end:]
        return [sentence for sentence in sentences if any(map(str.isalnum, sentence))]

    def _next_end(self) -> int:
        head = self._rest[:_LONGEST]
        ends = (found.end() for found in _END.finditer(head) if not _NO_END.search(head[: found.end()]))
        if (end := next(ends, 0)) or len(head) < _LONGEST:
            return end
        return next((at + len(mark) for mark in (", ", " ") if (at := head.rfind(mark)) > _LONGEST // 3), _LONGEST)
