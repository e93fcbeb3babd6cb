"""Runs the scheduler's steps on a model. Nothing here waits for the device but a step's own result."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from continuo.configs.limits import blocks_for
from continuo.engine.models.decoder import Decoder
from continuo.engine.models.rope import rope_table
from continuo.engine.worker.capacity import Capacity
from continuo.engine.worker.inputs import InputBuffers
from continuo.engine.worker.sampler import Sampler
from continuo.kernels.ops import Batch
from continuo.managers.scheduler.step import Step, StepResult, TokenMasks

# The blocks that are used first are touched at start-up, so that the first requests do not wait for fresh pages.
_WARM_TOKENS, _WARM_BYTES = 8192, 128 << 20


class ModelRunner:
    def __init__(self, model: Decoder[Any], capacity: Capacity, record: bool = True) -> None:
        shape, ops = model.shape, model.ops
        self._ops = ops
        self._inputs = InputBuffers(capacity, ops.device)
        self._sampler = Sampler(capacity.num_rows, capacity.max_samples, ops.device)
        caches = [
            ops.new_kv_cache(capacity.num_blocks, shape.num_kv_heads, shape.head_dim) for _ in range(shape.num_layers)
        ]
        warm_blocks = min(blocks_for(_WARM_TOKENS), _WARM_BYTES // sum(cache.data[0].nbytes for cache in caches))
        for cache in caches:
            cache.data[:warm_blocks].zero_()
        rope = rope_table(shape, capacity.max_model_len).to(ops.device)

        def forward(batch: Batch) -> Tensor:
            return model.forward(batch, caches, rope)

        self._forward = ops.record(forward, self._inputs.capacity) if record else forward

    def progress(self) -> int:
        return self._ops.progress()

    def forward(self, step: Step) -> tuple[Batch, Tensor]:
        self._sampler.admit(step.admissions)
        batch = self._inputs.load(step)
        return batch, self._forward(batch)

    def sample(
        self, step: Step, batch: Batch, logits: Tensor, masks: TokenMasks | None = None
    ) -> Callable[[], StepResult]:
        """Call it before the next `forward`. The function returned waits for the result."""
        samples = self._ops.sample(logits, self._sampler.tables_with(masks), batch)
        return self._sampler.start_reading(samples, step)
