"""Works out, for each step, which tokens the constrained sequences may sample.

A matcher only follows its sequence's committed tokens, catching up when a mask is needed. So it has nothing to
undo after preemption or a refused draft, and a new worker rebuilds it from the tokens alone.
"""

from array import array
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from continuo.managers.messages import Finish, Request
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Step, TokenMasks
from continuo.managers.token_rules import Verdict, verdict

if TYPE_CHECKING:
    from llguidance import LLMatcher

Bits = NDArray[np.int32]
FillMasks = Callable[[list[tuple["LLMatcher", int]], Bits], None]  # each matcher's mask, into that row


@dataclass(slots=True)
class _Track:
    matcher: "LLMatcher | None"
    allowed: Bits | None  # from `allowed_token_ids`
    length: int  # of the sequence, as far as the matcher has read it


class _Entry(NamedTuple):
    at: int  # in the step
    sequence: Sequence
    matcher: "LLMatcher | None"
    ruled: Verdict | None


class GrammarMasker:
    def __init__(self, scheduler: Scheduler, vocab_size: int, fill_masks: FillMasks) -> None:
        """`vocab_size` counts the tokenizer's tokens too, if it has more than the model."""
        self._scheduler, self._words, self._fill_masks = scheduler, -(-vocab_size // 32), fill_masks
        self._tracks: dict[int, _Track] = {}

    def open(self, request: Request, matcher: "LLMatcher | None") -> None:
        sampling = request.sampling
        endings = () if matcher is None else sampling.stop_token_ids  # a complete grammar allows nothing else
        allowed = self._bits(sampling.allowed_token_ids + endings) if sampling.allowed_token_ids else None
        if matcher is not None or allowed is not None or sampling.rules:
            for choice in request.choices:
                copy = None if matcher is None else matcher.deep_copy()
                self._tracks[choice.sequence_id] = _Track(copy, allowed, len(request.prompt_token_ids))

    def close(self, sequence_ids: Iterable[int]) -> None:
        for sequence_id in sequence_ids:
            self._tracks.pop(sequence_id, None)

    def masks(self, step: Step) -> TokenMasks | None:
        """Every earlier step must have been committed."""
        entries = self._guided_entries(step) if self._tracks else []
        if not entries:
            return None
        bits = np.full((len(entries), self._words), -1, np.int32)
        if matchers := [(entry.matcher, row) for row, entry in enumerate(entries) if entry.matcher is not None]:
            self._fill_masks(matchers, bits)
        for mask, (at, sequence, matcher, ruled) in zip(bits, entries, strict=True):
            if (allowed := self._tracks[sequence.id].allowed) is not None:
                mask &= allowed
            if ruled:
                self._narrow(mask, self._bits(ruled.forced) if ruled.forced else ~self._bits(ruled.banned))
            sampling, made = sequence.sampling, step.starts[at] + step.counts[at] - sequence.prompt_length
            may_not_stop = made < sampling.min_tokens or sampling.prolongs_grammar
            if may_not_stop:
                self._narrow(mask, ~self._bits(sampling.stop_token_ids))
            if matcher is not None and matcher.is_error():
                mask[:] = 0  # which fails the sequence, unless this entry is a draft that turns out wrong
                if step.drafts is None or step.drafts[at] < 0:
                    cause = "the grammar could not be followed: " + matcher.get_error().partition("\n")[0]
                    self._scheduler.abort(sequence.id, Finish("abort", error=cause))
        places = (step.samples if step.scored is None else step.samples + step.scored).cumsum()
        indices = np.full(places[-1], -1, np.int32)
        indices[places[[entry.at for entry in entries]] - 1] = np.arange(len(entries))
        return TokenMasks(indices, bits)

    def _guided_entries(self, step: Step) -> list[_Entry]:
        entries: list[_Entry] = []
        rows, tenancies = step.rows.tolist(), step.tenancies.tolist()
        for at in np.flatnonzero(step.samples).tolist():
            sequence = self._scheduler.running.get(rows[at])
            if not sequence or sequence.tenancy != tenancies[at] or not (track := self._tracks.get(sequence.id)):
                continue
            matcher = track.matcher
            if matcher is not None and step.drafts is not None and (draft := int(step.drafts[at])) >= 0:
                before, _, earlier, _ = entries[-1]
                assert earlier is not None
                matcher = earlier.deep_copy()
                if before != at - 1 or not matcher.try_consume_tokens([draft]):
                    continue  # the entry before cannot sample this draft, so it and those after it count for nothing
            elif matcher is not None and track.length < len(sequence.token_ids):
                matcher.consume_tokens(sequence.token_ids[track.length :].tolist())
                track.length = len(sequence.token_ids)
            ruled = _ruled(step, at, sequence)
            if matcher is not None or track.allowed is not None or ruled:
                entries.append(_Entry(at, sequence, matcher, ruled))
        return entries

    def _narrow(self, mask: Bits, wanted: Bits) -> None:
        """Leaves the mask as it is if no token would remain: a grammar and `allowed_token_ids` come first."""
        if (narrowed := mask & wanted).any():
            mask[:] = narrowed

    def _bits(self, token_ids: Collection[int]) -> Bits:
        ids, bits = np.array(token_ids, np.uint32), np.zeros(self._words, np.uint32)
        np.bitwise_or.at(bits, ids >> 5, np.uint32(1) << (ids & 31))
        return bits.view(np.int32)


def _ruled(step: Step, at: int, sequence: Sequence) -> Verdict | None:
    """What a sequence's rules say of an entry's token, if anything."""
    if (rules := sequence.sampling.rules) is None:
        return None
    token_ids = sequence.token_ids
    if step.drafts is not None and step.drafts[at] >= 0:
        num_drafts = step.starts[at] + 1 - len(token_ids)
        token_ids = token_ids + array("i", step.drafts[at + 1 - num_drafts : at + 1].tolist())
    ruled = verdict(rules, token_ids, sequence.prompt_length)
    return ruled if ruled.forced or ruled.banned else None
