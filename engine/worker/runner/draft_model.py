"""Drafts with a smaller model.

It has a KV cache of its own, laid out by the main model's block tables, so it needs no scheduler. It samples
with each request's own parameters and noise, so where the two models agree, so do their draws.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.engine.worker.runner.runner import ModelRunner
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Admission, Step

_NO_BLOCKS = np.empty((0, 3), np.int64)


class _Reading(NamedTuple):
    """What the cache holds for a row: its first `length` tokens, and then `drafts`."""

    tenancy: int
    length: int
    drafts: list[int]


class DraftModel:
    def __init__(self, runner: ModelRunner, max_tokens: int, token_cost: float) -> None:
        self._runner, self._max_tokens = runner, max_tokens
        self.token_cost = token_cost
        self._readings: dict[int | None, _Reading] = {}  # by row
        self._hashes: dict[int, bytes] = {}  # of the full blocks that it has read, so that it shares prefixes too

    def has_idea(self, sequence: Sequence) -> bool:
        return True

    def unread(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - 1 - self._computed(sequence)

    def read(self, sequence: Sequence, count: int) -> None:
        self._run([sequence], [self._computed(sequence) + count])

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        return self._run([sequence for sequence, _ in wanted], [len(s.token_ids) + count - 1 for s, count in wanted])

    def _run(self, sequences: list[Sequence], ends: list[int]) -> list[list[int]]:
        """Computes each sequence up to its end, and returns the tokens that were sampled on the way."""
        admissions = tuple(map(_admission, sequences))
        blocks = np.array([(s.row, *entry) for s in sequences for entry in enumerate(s.blocks)])
        rows = np.array([admission.row for admission in admissions])
        known = np.array([len(sequence.token_ids) for sequence in sequences])
        first = starts = np.array([self._computed(sequence) for sequence in sequences])
        waits = []
        while (live := starts < ends).any():  # sampled tokens stay on the device, so nothing here waits for it
            counts = np.minimum(np.maximum(np.minimum(known, ends) - starts, 1), self._max_tokens // len(rows)) * live
            samples = live & (starts + counts >= known)
            step = Step(admissions, blocks, rows[live], rows[live], starts[live], counts[live], samples[live])
            waits.append((samples, self._runner.sample(step, *self._runner.forward(step))))
            admissions, blocks, starts = (), _NO_BLOCKS, starts + counts
        drafts: list[list[int]] = [[] for _ in sequences]
        for samples, wait in waits:
            for index, token_id in zip(np.flatnonzero(samples).tolist(), wait().token_ids.tolist(), strict=True):
                drafts[index].append(max(token_id, 0))
        for sequence, start, end, own in zip(sequences, first.tolist(), ends, drafts, strict=True):
            self._remember(sequence, start // BLOCK_SIZE, min(end, len(sequence.token_ids)), own[:-1])
        return drafts

    def _computed(self, sequence: Sequence) -> int:
        """How many of its tokens are in the cache, short of the last, which gives the logits."""
        most, reading = len(sequence.token_ids) - 1, self._readings.get(sequence.row)
        if reading and reading.tenancy == sequence.tenancy:
            length = reading.length
            for draft in reading.drafts:
                if length >= most or sequence.token_ids[length] != draft:
                    break
                length += 1
            return min(length, most)
        full = most // BLOCK_SIZE
        held = zip(sequence.blocks[:full], sequence.block_hashes(full), strict=False)
        return BLOCK_SIZE * next((at for at, (block, own) in enumerate(held) if self._hashes.get(block) != own), full)

    def _remember(self, sequence: Sequence, first_block: int, length: int, drafts: list[int]) -> None:
        self._readings[sequence.row] = _Reading(sequence.tenancy, length, drafts)
        for block in sequence.blocks[first_block:]:
            self._hashes.pop(block, None)
        start, full = max(first_block - 1, 0), length // BLOCK_SIZE  # drafts may have filled the one before
        self._hashes.update(zip(sequence.blocks[start:full], sequence.block_hashes(full)[start:], strict=False))


def _admission(sequence: Sequence) -> Admission:
    return sequence.admission(msgspec.structs.replace(sequence.sampling, logprobs=None, prompt_logprobs=None))
