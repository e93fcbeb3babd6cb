"""Works out, for each step, which tokens the constrained sequences may sample.

A matcher only follows its sequence's committed tokens, catching up when a mask is needed. So it has nothing to
undo after preemption or a refused draft, and a new worker rebuilds it from the tokens alone.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from continuo.managers.messages import Ending, Request
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Step, TokenMasks

if TYPE_CHECKING:
    from llguidance import LLMatcher

Bits = NDArray[np.int32]
FillMasks = Callable[[list[tuple["LLMatcher", int]], Bits], None]  # each matcher's mask, into that row


@dataclass(slots=True)
class _Track:
    matcher: "LLMatcher | None"
    allowed: Bits | None  # from `allowed_token_ids`
    length: int  # of the sequence, as far as the matcher has read it


class Guide:
    def __init__(self, scheduler: Scheduler, vocab_size: int, fill_masks: FillMasks) -> None:
        """`vocab_size` counts the tokenizer's tokens too, if it has more than the model."""
        self._scheduler, self._words, self._fill_masks = scheduler, -(-vocab_size // 32), fill_masks
        self._tracks: dict[int, _Track] = {}

    def open(self, request: Request, matcher: "LLMatcher | None") -> None:
        sampling = request.sampling
        endings = () if matcher is None else sampling.stop_token_ids  # a complete grammar allows nothing else
        allowed = self._bits(sampling.allowed_token_ids + endings) if sampling.allowed_token_ids else None
        if matcher is not None or allowed is not None:
            for choice in request.choices:
                own = None if matcher is None else matcher.deep_copy()
                self._tracks[choice.sequence_id] = _Track(own, allowed, len(request.prompt_token_ids))

    def close(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self._tracks.pop(sequence_id, None)

    def masks(self, step: Step) -> TokenMasks | None:
        """Every earlier step must have been committed."""
        entries = self._guided_entries(step) if self._tracks else []
        if not entries:
            return None
        bits = np.full((len(entries), self._words), -1, np.int32)
        if matchers := [(matcher, row) for row, (_, _, matcher) in enumerate(entries) if matcher is not None]:
            self._fill_masks(matchers, bits)
        for mask, (at, sequence, matcher) in zip(bits, entries, strict=True):
            if (allowed := self._tracks[sequence.id].allowed) is not None:
                mask &= allowed
            sampling, made = sequence.sampling, step.starts[at] + step.counts[at] - sequence.prompt_length
            may_not_stop = made < sampling.min_tokens or sampling.prolongs_grammar
            if may_not_stop and (going_on := mask & ~self._bits(sampling.stop_token_ids)).any():
                mask[:] = going_on
            if matcher is not None and matcher.is_error():
                mask[:] = 0  # which fails the sequence, unless this entry is a draft that turns out wrong
                if step.drafts is None or step.drafts[at] < 0:
                    cause = "the grammar could not be followed: " + matcher.get_error().partition("\n")[0]
                    self._scheduler.abort(sequence.id, Ending("abort", error=cause))
        places = (step.samples if step.scored is None else step.samples + step.scored).cumsum()
        indices = np.full(places[-1], -1, np.int32)
        indices[places[[at for at, _, _ in entries]] - 1] = np.arange(len(entries))
        return TokenMasks(indices, bits)

    def _guided_entries(self, step: Step) -> list[tuple[int, Sequence, "LLMatcher | None"]]:
        entries: list[tuple[int, Sequence, LLMatcher | None]] = []
        rows, tenancies = step.rows.tolist(), step.tenancies.tolist()
        for at in np.flatnonzero(step.samples).tolist():
            sequence = self._scheduler.running.get(rows[at])
            if not sequence or sequence.tenancy != tenancies[at] or not (track := self._tracks.get(sequence.id)):
                continue
            matcher = track.matcher
            if matcher is not None and step.drafts is not None and (draft := int(step.drafts[at])) >= 0:
                before, _, earlier = entries[-1]
                assert earlier is not None
                matcher = earlier.deep_copy()
                if before != at - 1 or not matcher.try_consume_tokens([draft]):
                    continue  # the entry before cannot sample this draft, so it and those after it count for nothing
            elif matcher is not None and track.length < len(sequence.token_ids):
                matcher.consume_tokens(sequence.token_ids[track.length :].tolist())
                track.length = len(sequence.token_ids)
            entries.append((at, sequence, matcher))
        return entries

    def _bits(self, token_ids: tuple[int, ...]) -> Bits:
        ids, bits = np.array(token_ids, np.uint32), np.zeros(self._words, np.uint32)
        np.bitwise_or.at(bits, ids >> 5, np.uint32(1) << (ids & 31))
        return bits.view(np.int32)
