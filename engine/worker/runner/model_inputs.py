"""What some models read beside tokens. A feed puts a tensor into the model's state, and fills it for each step."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.engine.models.encoder import places_of
from continuo.engine.models.layers.pooling import Pooler
from continuo.engine.models.model import ModelState
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import copy_to, scatter_rows, upload
from continuo.kernels.ops import Batch
from continuo.managers.messages import Image
from continuo.managers.scheduler.step import Step


class ModelInput(Protocol):
    def load(self, step: Step) -> None: ...


class AdapterInput:
    def __init__(self, state: ModelState, capacity: Capacity, device: torch.device, default_adapter: int = 0) -> None:
        self._choices = state.adapters = torch.zeros(capacity.num_rows, 2, device=device)
        self._default = default_adapter

    def load(self, step: Step) -> None:
        if step.admissions:
            chosen = [(admission.row, admission.extras.adapter or self._default) for admission in step.admissions]
            rows, adapters = np.array(chosen).T
            scatter_rows(self._choices, rows, np.stack([(adapters - 1).clip(0), adapters > 0], 1).astype(np.float32))


class SegmentInput:
    """Gives an encoder each token's row in its table of token types and positions."""

    def __init__(self, state: ModelState, capacity: Capacity, device: torch.device, shape: ModelConfig) -> None:
        self._places = state.places = torch.zeros(capacity.max_tokens, dtype=torch.int32, device=device)
        self._shape = shape
        self._by_row: dict[int, NDArray[np.int32]] = {}

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            self._by_row[admission.row] = places_of(self._shape, admission.token_ids, admission.extras.segments)
        entries = zip(step.rows.tolist(), step.starts.tolist(), step.counts.tolist(), strict=True)
        places = np.concatenate([self._by_row[row][start : start + count] for row, start, count in entries])
        copy_to(self._places[: len(places)], places)


class PoolerInput:
    """A pooler, with how many of each sequence's first tokens it leaves out."""

    def __init__(self, pooler: Pooler, capacity: Capacity) -> None:
        self._pooler = pooler
        self._by_row = np.zeros(capacity.num_rows, np.int32)
        self._skipped = self._by_row[:0]

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            self._by_row[admission.row] = admission.extras.pooled_from
        self._skipped = self._by_row[step.rows]

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._pooler(hidden, batch, upload(self._skipped, hidden.device))


class ImageInput:
    def __init__(
        self,
        state: ModelState,
        capacity: Capacity,
        device: torch.device,
        shape: ModelConfig,
        features_of: Callable[[Image], Tensor],
    ) -> None:
        assert shape.vision
        self._features = state.image_features = torch.empty(capacity.max_tokens, shape.hidden_size, device=device)
        self._indices = state.image_indices = torch.full((capacity.max_tokens,), -1, dtype=torch.int32, device=device)
        self._token_id, self._features_of = shape.vision.token_id, features_of
        self._images: dict[int, list[tuple[Image, NDArray[np.int64]]]] = {}  # by row, with their tokens' positions
        self._ends = np.zeros(capacity.num_rows, np.int64)  # of each row's last image
        self._is_blank = True

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            ids, images = admission.token_ids, admission.extras.images
            self._images[admission.row] = [
                (own, own.start + np.flatnonzero(ids[own.start : own.end] == self._token_id)) for own in images
            ]
            self._ends[admission.row] = images[-1].end if images else 0
        entries = np.flatnonzero(step.starts < self._ends[step.rows]).tolist()
        if not entries and self._is_blank:
            return
        indices, firsts, used = np.full(len(self._indices), -1, np.int32), step.counts.cumsum() - step.counts, 0
        for at in entries:
            for image, positions in self._images[int(step.rows[at])]:
                low, high = positions.searchsorted([step.starts[at], step.starts[at] + step.counts[at]]).tolist()
                self._features[used : used + high - low] = self._features_of(image)[low:high]
                indices[firsts[at] + positions[low:high] - step.starts[at]] = range(used, used + high - low)
                used += high - low
        copy_to(self._indices, indices)
        self._is_blank = not entries
