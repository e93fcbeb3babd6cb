"""Runs the scheduler's steps on a model. Nothing here waits for the device but a step's own result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from continuo.configs.limits import blocks_for
from continuo.engine.models.model import Model
from continuo.engine.weights.load import LoadedModel
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import start_download
from continuo.engine.worker.runner.inputs import InputBuffers
from continuo.engine.worker.runner.model_inputs import (
    AdapterInput,
    ImageInput,
    LongRopeInput,
    ModelInput,
    PoolerInput,
    SegmentInput,
)
from continuo.engine.worker.runner.routed_experts import RoutedExpertsRecorder, new_route_table
from continuo.engine.worker.runner.sampler import Sampler
from continuo.kernels.ops import SCRATCH_BLOCKS, Batch, KVCache
from continuo.managers.messages import Image
from continuo.managers.scheduler.step import Step, StepResult, TokenMasks

# The blocks that are used first are touched at start-up, so that the first requests do not wait for fresh pages.
_WARM_TOKENS = 8192
_WARM_BYTES = 128 << 20


@dataclass(frozen=True)
class KVPool:
    """The tensors that hold the blocks' contents. They can outlive the weights that filled them."""

    caches: list[KVCache]
    routes: NDArray[np.uint16] | None = None  # see routed_experts.py


def new_kv_pool(model: Model, num_blocks: int, records_routes: bool = False) -> KVPool:
    caches = model.new_state(num_blocks, 1).caches
    block_bytes = sum(cache.data[0].nbytes for cache in caches)
    warm_blocks = min(blocks_for(_WARM_TOKENS), _WARM_BYTES // block_bytes)
    for cache in caches:
        cache.data[:warm_blocks].zero_()
    return KVPool(caches, new_route_table(model.model_config, num_blocks) if records_routes else None)


class ModelRunner:
    def __init__(
        self,
        loaded: LoadedModel,
        capacity: Capacity,
        pool: KVPool,
        features_of: Callable[[Image], Tensor] | None = None,
        record: bool = True,
    ) -> None:
        """Allocates the buffers and, with `record`, records the forward pass so that each step replays it."""
        model = loaded.model
        config = model.model_config
        device = model.ops.device
        self._ops = model.ops
        self._inputs = InputBuffers(capacity, device)
        self._sampler = Sampler(capacity.num_rows, capacity.max_samples, device)
        state = model.new_state(1, capacity.max_model_len)
        state.caches = pool.caches

        self._model_inputs: list[ModelInput] = []
        self._routes: RoutedExpertsRecorder | None = None
        self._pooler: PoolerInput | None = None
        if pool.routes is not None:
            self._routes = RoutedExpertsRecorder(state, capacity, device, pool.routes)
            self._model_inputs.append(self._routes)
        if loaded.has_adapters:
            self._model_inputs.append(AdapterInput(state, capacity, device, loaded.default_adapter))
        if loaded.pooler:
            self._pooler = PoolerInput(loaded.pooler, capacity)
            self._model_inputs.append(self._pooler)
        if config.num_segments:
            self._model_inputs.append(SegmentInput(state, capacity, device, config))
        if config.rope.short_length:
            self._model_inputs.append(LongRopeInput(state, capacity, device, config.rope.short_length))
        if features_of:
            self._model_inputs.append(ImageInput(state, capacity, device, config, features_of))

        def forward(batch: Batch) -> Tensor:
            return model.forward(batch, state)

        self._forward: Callable[[Batch], Tensor] = forward
        if record and model.is_recordable:
            self._record(pool)

    def forward(self, step: Step) -> tuple[Batch, Tensor]:
        """Launches a step's forward pass. Returns its batch and its logits, or hidden states if the model pools."""
        self._sampler.admit(step.admissions)
        for model_input in self._model_inputs:
            model_input.load(step)
        batch = self._inputs.load(step)
        return batch, self._forward(batch)

    def sample(
        self, step: Step, batch: Batch, logits: Tensor, masks: TokenMasks | None = None
    ) -> Callable[[], StepResult]:
        """Launches sampling or pooling, and returns a function that waits for it. Call it before the next `forward`."""
        if self._pooler:
            wait_for_vectors = start_download(self._pooler(logits, batch))
            return lambda: StepResult(np.empty(0, np.int32), vectors=wait_for_vectors())
        samples = self._ops.sample(logits, self._sampler.tables_with(masks), batch)
        wait_for_result = self._sampler.start_reading(samples, step)
        if self._routes:
            return self._routes.start_reading(step, wait_for_result)
        return wait_for_result

    def _record(self, pool: KVPool) -> None:
        """Replaces the forward pass by a recording. That writes to the first blocks, which may hold cached values."""
        scratch = [cache.data[:SCRATCH_BLOCKS] for cache in pool.caches]
        saved = [blocks.clone() for blocks in scratch]
        self._forward = self._ops.record(self._forward, self._inputs.largest_batch)
        for blocks, values in zip(scratch, saved, strict=True):
            blocks.copy_(values)
