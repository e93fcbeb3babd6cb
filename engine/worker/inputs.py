"""The persistent buffers that a forward pass reads, and how a step fills them."""

import numpy as np
import torch

from continuo.configs.limits import blocks_for
from continuo.kernels.ops import Batch
from continuo.managers.scheduler.step import Step


class InputBuffers:
    def __init__(self, max_tokens: int, num_rows: int, max_model_len: int, device: torch.device) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.capacity = Batch(
            token_rows=zeros(max_tokens),
            positions=zeros(max_tokens),
            query_starts=zeros(num_rows + 1),
            sample_indices=zeros(num_rows),
            token_ids=torch.empty(num_rows, max_model_len, dtype=torch.int32, device=device),
            block_tables=zeros(num_rows, blocks_for(max_model_len)),
        )

    def load(self, step: Step) -> Batch:
        """Only new sequences' tokens are copied in. The sampling op appends the rest where they are."""
        for admission in step.admissions:
            self.capacity.token_ids[admission.row, : len(admission.token_ids)] = torch.from_numpy(admission.token_ids)
        if len(step.new_blocks):
            rows, places, blocks = torch.from_numpy(step.new_blocks).unbind(1)
            self.capacity.block_tables[rows, places] = blocks.int()
        ends = step.counts.cumsum()
        sample_indices = ends[step.samples] - 1
        batch = self.capacity.head(int(ends[-1]), len(ends), len(sample_indices))
        positions = np.arange(ends[-1]) + (step.starts + step.counts - ends).repeat(step.counts)
        batch.token_rows.copy_(torch.from_numpy(step.rows.repeat(step.counts)))
        batch.positions.copy_(torch.from_numpy(positions))
        batch.query_starts[1:].copy_(torch.from_numpy(ends))
        batch.sample_indices.copy_(torch.from_numpy(sample_indices))
        return batch
