"""The persistent buffers that a forward pass reads, and how a step fills them."""

import functools

import numpy as np
import torch

from continuo.configs.limits import blocks_for
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import copy_to, scatter_rows
from continuo.kernels.ops import Batch
from continuo.managers.scheduler.step import Step


class InputBuffers:
    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        max_tokens, num_rows, max_model_len = capacity.max_tokens, capacity.num_rows, capacity.max_model_len
        # The four arrays that change with each step lie end to end, 16-byte aligned, and travel as one copy.
        lengths = [max_tokens, max_tokens, num_rows + 1, capacity.max_samples]
        starts = np.cumsum([0] + [length + -length % 4 for length in lengths]).tolist()
        spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
        self._staged = np.zeros(starts[-1], np.int32)
        self._packed = torch.zeros(starts[-1], dtype=torch.int32, device=device)
        self._token_rows, self._positions, self._query_starts, self._sample_indices = (self._staged[s] for s in spans)
        self._counting = np.arange(max_tokens + 1, dtype=np.int32)
        token_rows, positions, query_starts, sample_indices = (self._packed[span] for span in spans)
        token_ids = torch.empty(num_rows, max_model_len, dtype=torch.int32, device=device)
        block_tables = torch.zeros(num_rows, blocks_for(max_model_len), dtype=torch.int32, device=device)
        self.capacity = Batch(token_rows, positions, query_starts, sample_indices, token_ids, block_tables)
        self._block_entries, self._blocks_per_row = block_tables.view(-1), block_tables.shape[1]
        self._head = functools.lru_cache(1024)(self.capacity.head)  # slicing tensors is slow

    def load(self, step: Step) -> Batch:
        """Only new sequences' tokens, and drafts, are copied in. The sampling op appends the rest where they are."""
        for admission in step.admissions:
            copy_to(self.capacity.token_ids[admission.row, : len(admission.token_ids)], admission.token_ids)
        if len(step.new_blocks):
            rows, places, blocks = step.new_blocks.T
            scatter_rows(self._block_entries, rows * self._blocks_per_row + places, blocks.astype(np.int32))
        if step.drafts is not None:
            token_ids, drafted = self.capacity.token_ids, step.drafts >= 0
            places = step.rows * token_ids.shape[1] + step.starts
            scatter_rows(token_ids.view(-1), places[drafted], step.drafts[drafted])
        ends = step.counts.cumsum()
        sampled = ends[step.samples] - 1
        if step.scored is not None:
            firsts = (ends - step.counts - (step.scored.cumsum() - step.scored)).repeat(step.scored)
            sampled = np.union1d(sampled, firsts + self._counting[: len(firsts)])
        tokens, sequences, samples = int(ends[-1]), len(ends), len(sampled)
        self._pad()
        self._token_rows[:tokens] = step.rows.repeat(step.counts)
        self._positions[:tokens] = step.positions()
        self._query_starts[1 : sequences + 1] = ends
        self._sample_indices[:samples] = sampled
        copy_to(self._packed, self._staged)
        return self._head(tokens, sequences, samples)

    def _pad(self) -> None:
        num_rows = len(self._query_starts) - 1
        self._token_rows[:num_rows] = -1
        self._query_starts[:] = self._counting[: num_rows + 1]
        self._sample_indices[:num_rows] = self._counting[:num_rows]
