"""Drafts by prompt lookup: what followed the sequence's last few tokens the last time they came."""

from continuo.managers.scheduler.sequence import Sequence


class PromptLookup:
    token_cost = 0.0

    def __init__(self, lengths: range) -> None:
        self._lengths = lengths

    def has_idea(self, sequence: Sequence) -> bool:
        return self._continuation(sequence, self._lengths[:1]) is not None

    def unread(self, sequence: Sequence) -> int:
        return 0

    def read(self, sequence: Sequence, count: int) -> None:
        pass

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        drafts = []
        for sequence, count in wanted:
            start = self._continuation(sequence, self._lengths)
            following = [] if start is None else sequence.token_ids[start : start + count].tolist()
            drafts.append((following * count)[:count])  # a match near the end is a loop, so it goes round again
        return drafts

    @staticmethod
    def _continuation(sequence: Sequence, lengths: range) -> int | None:
        """The place after the latest of the longest matches."""
        data, size = sequence.token_ids.tobytes(), sequence.token_ids.itemsize
        found, end = None, len(data) - size
        for length in lengths:
            suffix = data[-length * size :]
            while (at := data.rfind(suffix, 0, end)) > 0 and at % size:  # not on a token's boundary
                end = at + len(suffix) - 1
            if at < 0:
                break
            end = at + len(suffix)  # a longer match cannot end later
            found = end // size
        return found
