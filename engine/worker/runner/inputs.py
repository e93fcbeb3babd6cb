"""The persistent buffers that a forward pass reads, and how a step fills them."""

import functools

import numpy as np
import torch

from continuo.configs.limits import blocks_for
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import copy_to, scatter_rows
from continuo.kernels.ops import Batch
from continuo.managers.scheduler.step import Ints, Step

_ALIGNMENT = 4  # int32 values: 16 bytes


class InputBuffers:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._num_rows = capacity.num_rows
        # The four arrays that change with each step lie end to end, so that they reach the device in one copy.
        spans = []
        size = 0
        for length in (capacity.max_tokens, capacity.max_tokens, capacity.num_rows + 1, capacity.max_samples):
            spans.append(slice(size, size + length))
            size += length + -length % _ALIGNMENT
        self._on_host = np.zeros(size, np.int32)
        self._on_device = torch.zeros(size, dtype=torch.int32, device=device)
        self._token_rows, self._positions, self._query_starts, self._sample_indices = (
            self._on_host[span] for span in spans
        )
        token_rows, positions, query_starts, sample_indices = (self._on_device[span] for span in spans)
        self._arange = np.arange(capacity.max_tokens + 1, dtype=np.int32)

        self._blocks_per_row = blocks_for(capacity.max_model_len)
        token_ids = torch.empty(capacity.num_rows, capacity.max_model_len, dtype=torch.int32, device=device)
        block_tables = torch.zeros(capacity.num_rows, self._blocks_per_row, dtype=torch.int32, device=device)
        self._flat_block_tables = block_tables.view(-1)
        self.largest_batch = Batch(token_rows, positions, query_starts, sample_indices, token_ids, block_tables)
        self._batch_of_size = functools.lru_cache(1024)(self.largest_batch.head)  # slicing tensors is slow

    def load(self, step: Step) -> Batch:
        """Fills the buffers for a step, and returns the part of them that it uses."""
        self._update_tables(step)
        ends = step.counts.cumsum()
        sample_indices = self._tokens_that_need_logits(step, ends)
        num_tokens = int(ends[-1])
        self._pad()
        self._token_rows[:num_tokens] = step.rows.repeat(step.counts)
        self._positions[:num_tokens] = step.positions()
        self._query_starts[1 : len(ends) + 1] = ends
        self._sample_indices[: len(sample_indices)] = sample_indices
        copy_to(self._on_device, self._on_host)
        return self._batch_of_size(num_tokens, len(ends), len(sample_indices))

    def _update_tables(self, step: Step) -> None:
        """Copies in new blocks, new sequences' tokens, and drafts. The sampling op appends the other tokens itself."""
        token_ids = self.largest_batch.token_ids
        for admission in step.admissions:
            copy_to(token_ids[admission.row, : len(admission.token_ids)], admission.token_ids)
        if len(step.new_blocks):
            rows, indices, blocks = step.new_blocks.T
            scatter_rows(self._flat_block_tables, rows * self._blocks_per_row + indices, blocks.astype(np.int32))
        if step.drafts is not None:
            is_draft = step.drafts >= 0
            flat_indices = step.rows * token_ids.shape[1] + step.starts
            scatter_rows(token_ids.view(-1), flat_indices[is_draft], step.drafts[is_draft])

    def _tokens_that_need_logits(self, step: Step, ends: Ints) -> Ints:
        """Returns the indices, among the step's tokens, of those that sample or that score a prompt."""
        sampling = ends[step.samples] - 1
        if step.scored is None:
            return sampling
        scored_before = step.scored.cumsum() - step.scored
        shifts = (ends - step.counts - scored_before).repeat(step.scored)
        return np.union1d(sampling, shifts + self._arange[: len(shifts)])

    def _pad(self) -> None:
        """Makes each unused entry one token of no row, which is what a CUDA graph of a larger size will read."""
        num_rows = self._num_rows
        self._token_rows[:num_rows] = -1
        self._query_starts[:] = self._arange[: num_rows + 1]
        self._sample_indices[:num_rows] = self._arange[:num_rows]
