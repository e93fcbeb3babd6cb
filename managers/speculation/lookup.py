"""Drafts by prompt lookup: what followed the sequence's last few tokens the last time they came."""

from continuo.managers.scheduler.sequence import Sequence


class PromptLookup:
    """A `Proposer` with no model, so it has nothing to process and its drafts cost nothing to make."""

    token_cost = 0.0

    def __init__(self, ngram_lengths: range) -> None:
        self._ngram_lengths = ngram_lengths

    def can_propose(self, sequence: Sequence) -> bool:
        return _find_continuation(sequence, self._ngram_lengths[:1]) is not None

    def num_unprocessed_tokens(self, sequence: Sequence) -> int:
        return 0

    def process(self, sequence: Sequence, count: int) -> None:
        pass

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        drafts = []
        for sequence, count in wanted:
            start = _find_continuation(sequence, self._ngram_lengths)
            following = [] if start is None else sequence.token_ids[start : start + count].tolist()
            drafts.append((following * count)[:count])  # a match near the end is a loop, so it goes round again
        return drafts


def _find_continuation(sequence: Sequence, ngram_lengths: range) -> int | None:
    """Returns the position after the latest of the longest earlier matches of the sequence's end, if there is one."""
    data = sequence.token_ids.tobytes()
    token_bytes = sequence.token_ids.itemsize
    position = None
    end = len(data) - token_bytes
    for length in ngram_lengths:
        suffix = data[-length * token_bytes :]
        offset = data.rfind(suffix, 0, end)
        while offset > 0 and offset % token_bytes:  # not on a token's boundary
            offset = data.rfind(suffix, 0, offset + len(suffix) - 1)
        if offset < 0:
            break
        end = offset + len(suffix)  # a longer match cannot end later
        position = end // token_bytes
    return position
