"""Runs the scheduler's steps on a model."""

from typing import Any

from continuo.configs.model import ModelShape
from continuo.engine.models.decoder import Decoder
from continuo.engine.models.rope import rope_table
from continuo.engine.worker.capacity import Capacity
from continuo.engine.worker.inputs import InputBuffers
from continuo.engine.worker.sampler import Sampler
from continuo.kernels.ops import Ops
from continuo.managers.scheduler.step import Step, StepResult


class ModelRunner:
    def __init__(
        self, model: Decoder[Any], shape: ModelShape, ops: Ops[Any], capacity: Capacity, num_rows: int, max_tokens: int
    ) -> None:
        self._ops = ops
        self._inputs = InputBuffers(max_tokens, num_rows, capacity.max_model_len, ops.device)
        self._sampler = Sampler(num_rows, ops.device)
        caches = [
            ops.new_kv_cache(capacity.num_blocks, shape.num_kv_heads, shape.head_dim) for _ in range(shape.num_layers)
        ]
        rope = rope_table(shape, capacity.max_model_len).to(ops.device)
        self._forward = ops.record(lambda batch: model.forward(batch, caches, rope), self._inputs.capacity)

    def run(self, step: Step) -> StepResult:
        self._sampler.admit(step.admissions)
        batch = self._inputs.load(step)
        samples = self._ops.sample(self._forward(batch), self._sampler.tables, batch)
        return self._sampler.read(samples, step.rows[step.samples])
