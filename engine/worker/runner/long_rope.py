"""Gives each token its row of a LongRoPE table: the short factors or the long ones, by its sequence's length."""

import numpy as np
import torch

from continuo.engine.models.model import ModelState
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import copy_to
from continuo.managers.scheduler.step import Step


class LongRopeInput:
    """A sequence's length on admission decides, since the scheduler admits it again when it outgrows `short_length`."""

    def __init__(self, state: ModelState, capacity: Capacity, device: torch.device, short_length: int) -> None:
        self._rope_rows = torch.zeros(capacity.max_tokens, dtype=torch.int32, device=device)
        state.long_rope_rows = self._rope_rows
        self._short_length = short_length
        self._offsets = np.zeros(capacity.num_rows, np.int64)  # where each row's part of the table begins

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            is_long = len(admission.token_ids) > self._short_length
            self._offsets[admission.row] = self._short_length if is_long else 0
        rope_rows = step.positions() + self._offsets[step.rows].repeat(step.counts)
        copy_to(self._rope_rows[: len(rope_rows)], rope_rows.astype(np.int32))
