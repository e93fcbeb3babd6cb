"""Builds a worker from settings: picks the device, loads the weights and sizes the cache."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import ModelShape
from continuo.configs.settings import Settings
from continuo.engine.models.decoder import Decoder
from continuo.engine.worker.capacity import Capacity, fit_capacity, wanted_capacity
from continuo.engine.worker.platforms import asked_dtype, choose_platform
from continuo.engine.worker.runner import ModelRunner
from continuo.engine.worker.weights import RandomWeights, SafetensorsWeights
from continuo.engine.worker.worker import Worker
from continuo.kernels.ops import Ops
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Admission, Step

logger = logging.getLogger(__name__)


def start_worker(settings: Settings, shape: ModelShape, folder: Path) -> Worker:
    platform = choose_platform(settings, shape)
    wanted = wanted_capacity(settings, shape.max_positions, platform.default_max_tokens)
    platform.check_weights_fit(shape.num_parameters)
    model = _load_model(settings, shape, platform.ops, folder)
    block_bytes = shape.num_layers * platform.ops.new_kv_cache(1, shape.num_kv_heads, shape.head_dim).data.nbytes
    room = platform.room_for_cache(lambda: run_largest_step(model, wanted))
    capacity = fit_capacity(settings, wanted, block_bytes, room)
    runner = ModelRunner(model, capacity)
    logger.info(
        "loaded %s: %s, max_model_len %d, KV pool of %d tokens (up to %d MiB)",
        *(settings.model, platform.description, capacity.max_model_len, capacity.num_blocks * BLOCK_SIZE),
        capacity.num_blocks * block_bytes >> 20,
    )
    scheduler = Scheduler(capacity.num_blocks, capacity.num_rows, capacity.max_tokens, settings.enable_prefix_caching)
    overlap = platform.overlaps if settings.async_scheduling is None else settings.async_scheduling
    return Worker(scheduler, runner, capacity.max_model_len, overlap)


def _load_model(settings: Settings, shape: ModelShape, ops: Ops[Any], folder: Path) -> Decoder[Any]:
    if settings.load_format == "dummy":
        logger.warning("the weights are random (--load-format dummy), so the output means nothing")
        return Decoder(shape, ops, RandomWeights(shape, asked_dtype(settings), ops.device))
    with SafetensorsWeights(folder, asked_dtype(settings)) as weights:
        model = Decoder(shape, ops, weights)
    if weights.unread:
        logger.warning(
            "the model has no use for %d stored tensors, such as %s", len(weights.unread), min(weights.unread)
        )
    return model


def run_largest_step(model: Decoder[Any], capacity: Capacity) -> ModelRunner:
    """Every row and the whole token budget, all on one block. Returns the runner, whose buffers count too."""
    rows = np.arange(capacity.num_rows)
    counts = np.minimum((capacity.max_tokens + rows) // len(rows), capacity.max_model_len - 1).clip(1)
    sampling = Sampling(seed=0, max_tokens=1)
    admissions = tuple(Admission(row, np.zeros(n, np.int32), n, 0, sampling) for row, n in enumerate(counts.tolist()))
    step = Step(admissions, np.empty((0, 3), np.int64), rows, rows, rows * 0, counts, counts < capacity.max_model_len)
    runner = ModelRunner(model, capacity, record=False)
    runner.sample(step, *runner.forward(step))()
    return runner
