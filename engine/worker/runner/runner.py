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
from continuo.engine.worker.runner.long_rope import LongRopeInput
from continuo.engine.worker.runner.model_inputs import AdapterInput, ImageInput, ModelInput, PoolerInput, SegmentInput
from continuo.engine.worker.runner.routed_experts import RoutedExpertsRecorder, new_route_table
from continuo.engine.worker.runner.sampler import Sampler
from continuo.kernels.ops import SCRATCH_BLOCKS, Batch, KVCache
from continuo.managers.messages import Image
from continuo.managers.scheduler.step import Step, StepResult, TokenMasks

# The blocks that are used first are touched at start-up, so that the first requests do not wait for fresh pages.
_WARM_TOKENS, _WARM_BYTES = 8192, 128 << 20


@dataclass(frozen=True)
class KvPool:
    """What the blocks hold. It can outlive the weights that filled it."""

    caches: list[KVCache]
    routes: NDArray[np.uint16] | None = None


def new_pool(model: Model, num_blocks: int, keeps_routes: bool = False) -> KvPool:
    caches = model.new_state(num_blocks, 1).caches
    warm_blocks = min(blocks_for(_WARM_TOKENS), _WARM_BYTES // sum(cache.data[0].nbytes for cache in caches))
    for cache in caches:
        cache.data[:warm_blocks].zero_()
    return KvPool(caches, new_route_table(model.shape, num_blocks) if keeps_routes else None)


class ModelRunner:
    def __init__(
        self,
        loaded: LoadedModel,
        capacity: Capacity,
        pool: KvPool,
        features_of: Callable[[Image], Tensor] | None = None,
        record: bool = True,
    ) -> None:
        model = loaded.model
        self._pooler = PoolerInput(loaded.pooler, capacity) if loaded.pooler else None
        self._ops = ops = model.ops
        self._inputs = InputBuffers(capacity, ops.device)
        self._sampler = Sampler(capacity.num_rows, capacity.max_samples, ops.device)
        state = model.new_state(1, capacity.max_model_len)
        state.caches = pool.caches
        self._routes = None if pool.routes is None else RoutedExpertsRecorder(state, capacity, ops.device, pool.routes)
        self._feeds: list[ModelInput] = [self._routes] if self._routes else []
        if loaded.has_adapters:
            self._feeds.append(AdapterInput(state, capacity, ops.device, loaded.default_adapter))
        if self._pooler:
            self._feeds.append(self._pooler)
        if model.shape.num_segments:
            self._feeds.append(SegmentInput(state, capacity, ops.device, model.shape))
        if short_length := model.shape.rope.short_length:
            self._feeds.append(LongRopeInput(state, capacity, ops.device, short_length))
        if features_of:
            self._feeds.append(ImageInput(state, capacity, ops.device, model.shape, features_of))

        def forward(batch: Batch) -> Tensor:
            return model.forward(batch, state)

        scratched = [cache.data[:SCRATCH_BLOCKS] for cache in pool.caches]
        kept = [blocks.clone() for blocks in scratched]
        self._forward = ops.record(forward, self._inputs.capacity) if record and model.is_recordable else forward
        for blocks, values in zip(scratched, kept, strict=True):
            blocks.copy_(values)

    def forward(self, step: Step) -> tuple[Batch, Tensor]:
        self._sampler.admit(step.admissions)
        for feed in self._feeds:
            feed.load(step)
        batch = self._inputs.load(step)
        return batch, self._forward(batch)

    def sample(
        self, step: Step, batch: Batch, logits: Tensor, masks: TokenMasks | None = None
    ) -> Callable[[], StepResult]:
        """Call it before the next `forward`. The function returned waits for the result."""
        if self._pooler:
            vectors = start_download(self._pooler(logits, batch))
            return lambda: StepResult(np.empty(0, np.int32), vectors=vectors())
        samples = self._ops.sample(logits, self._sampler.tables_with(masks), batch)
        wait = self._sampler.start_reading(samples, step)
        return self._routes.start_reading(step, wait) if self._routes else wait
