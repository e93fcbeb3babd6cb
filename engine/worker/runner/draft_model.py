"""Drafts with a smaller model.

It has a separate KV cache, laid out by the main model's block tables, so it needs no scheduler. It samples
with each request's parameters and noise, so where the two models agree, so do their draws.
"""

from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.engine.worker.runner.runner import ModelRunner
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Admission, Bools, Ints, Step, StepResult

_NO_BLOCKS = np.empty((0, 3), np.int64)

_Pass = tuple[Bools, Callable[[], StepResult]]  # which sequences sampled in it, and the wait for its result


class _CachedRow(NamedTuple):
    """What the draft model's cache holds for a row: its first `length` tokens, and then `drafts`."""

    row_generation: int
    length: int
    drafts: list[int]


class DraftModel:
    """A `Proposer` that runs a model."""

    def __init__(self, runner: ModelRunner, max_tokens: int, token_cost: float) -> None:
        self._runner = runner
        self._max_tokens = max_tokens
        self.token_cost = token_cost
        self._cached_rows: dict[int | None, _CachedRow] = {}
        self._hash_by_block: dict[int, bytes] = {}  # of the full blocks that it has computed, to share prefixes too

    def can_propose(self, sequence: Sequence) -> bool:
        return True

    def num_unprocessed_tokens(self, sequence: Sequence) -> int:
        return len(sequence.token_ids) - 1 - self._num_computed_tokens(sequence)

    def process(self, sequence: Sequence, count: int) -> None:
        self._run([sequence], [self._num_computed_tokens(sequence) + count])

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        sequences = [sequence for sequence, _ in wanted]
        ends = [len(sequence.token_ids) + count - 1 for sequence, count in wanted]
        return self._run(sequences, ends)

    def _run(self, sequences: list[Sequence], ends: list[int]) -> list[list[int]]:
        """Computes each sequence up to its end, and returns the tokens that were sampled on the way."""
        starts = [self._num_computed_tokens(sequence) for sequence in sequences]
        drafts: list[list[int]] = [[] for _ in sequences]
        for samples, wait_for_result in self._launch(sequences, np.array(starts), np.array(ends)):
            token_ids = wait_for_result().token_ids.tolist()
            for index, token_id in zip(np.flatnonzero(samples).tolist(), token_ids, strict=True):
                drafts[index].append(max(token_id, 0))  # after a failure, any token will do
        for sequence, start, end, sampled in zip(sequences, starts, ends, drafts, strict=True):
            self._remember(sequence, start // BLOCK_SIZE, min(end, len(sequence.token_ids)), sampled[:-1])
        return drafts

    def _launch(self, sequences: list[Sequence], starts: Ints, ends: Ints) -> list[_Pass]:
        """Launches every pass from `starts` to `ends`. Sampled tokens stay on the device, so none waits for another."""
        admissions = tuple(map(_admission, sequences))
        new_blocks = np.array(
            [(sequence.row, index, block) for sequence in sequences for index, block in enumerate(sequence.blocks)]
        )
        rows = np.array([admission.row for admission in admissions])
        num_tokens = np.array([len(sequence.token_ids) for sequence in sequences])
        known_ends = np.minimum(num_tokens, ends)
        max_count = self._max_tokens // len(rows)
        passes = []
        while (is_live := starts < ends).any():
            # Known tokens go in chunks, and drafts one at a time.
            counts = np.where(is_live, np.minimum(np.maximum(known_ends - starts, 1), max_count), 0)
            samples = is_live & (starts + counts >= num_tokens)
            live_rows = rows[is_live]
            step = Step(
                admissions, new_blocks, live_rows, live_rows, starts[is_live], counts[is_live], samples[is_live]
            )
            passes.append((samples, self._runner.sample(step, *self._runner.forward(step))))
            admissions = ()
            new_blocks = _NO_BLOCKS
            starts = starts + counts
        return passes

    def _num_computed_tokens(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens are in the cache, short of the last, which gives the logits."""
        limit = len(sequence.token_ids) - 1
        cached = self._cached_rows.get(sequence.row)
        if cached and cached.row_generation == sequence.row_generation:
            length = cached.length
            for draft in cached.drafts:
                if length >= limit or sequence.token_ids[length] != draft:
                    break
                length += 1
            return min(length, limit)
        num_full_blocks = limit // BLOCK_SIZE
        hashes = sequence.block_hashes(num_full_blocks)
        for index, block in enumerate(sequence.blocks[:num_full_blocks]):
            if self._hash_by_block.get(block) != hashes[index]:
                return index * BLOCK_SIZE
        return num_full_blocks * BLOCK_SIZE

    def _remember(self, sequence: Sequence, first_block: int, length: int, drafts: list[int]) -> None:
        """Records what the cache holds for a sequence whose blocks were written from `first_block` on."""
        self._cached_rows[sequence.row] = _CachedRow(sequence.row_generation, length, drafts)
        for block in sequence.blocks[first_block:]:
            self._hash_by_block.pop(block, None)
        start = max(first_block - 1, 0)  # drafts may have filled the one before
        end = length // BLOCK_SIZE
        self._hash_by_block.update(zip(sequence.blocks[start:end], sequence.block_hashes(end)[start:], strict=False))


def _admission(sequence: Sequence) -> Admission:
    return sequence.admission(msgspec.structs.replace(sequence.sampling, logprobs=None, prompt_logprobs=None))
