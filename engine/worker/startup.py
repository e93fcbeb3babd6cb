"""Builds a worker from settings: picks the kernels, loads the weights and sizes the cache."""

import logging
from pathlib import Path
from typing import Any

import torch

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import ModelShape
from continuo.configs.settings import Settings
from continuo.engine.models.decoder import Decoder
from continuo.engine.worker.capacity import plan_capacity
from continuo.engine.worker.resources import free_memory, usable_cores
from continuo.engine.worker.runner import ModelRunner
from continuo.engine.worker.weights import SafetensorsWeights
from continuo.engine.worker.worker import Worker
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.ops import Ops
from continuo.kernels.reference import ReferenceOps
from continuo.managers.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)


def start_worker(settings: Settings, shape: ModelShape, folder: Path) -> Worker:
    dtype: torch.dtype | None = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    threads = settings.threads or usable_cores()
    ops = _choose_ops(settings, torch.float32 if dtype == torch.float32 else torch.float16, threads)
    with SafetensorsWeights(folder, dtype) as weights:
        model = Decoder(shape, ops, weights)
    if weights.unread:
        logger.warning(
            "the model has no use for %d stored tensors, such as %s", len(weights.unread), min(weights.unread)
        )

    block_bytes = shape.num_layers * ops.new_kv_cache(1, shape.num_kv_heads, shape.head_dim).data.nbytes
    capacity = plan_capacity(settings, shape.max_positions, block_bytes, free_memory())
    pool_tokens = capacity.num_blocks * BLOCK_SIZE
    max_tokens = min(settings.max_num_batched_tokens, pool_tokens)
    num_rows = min(settings.max_num_seqs, max_tokens, capacity.num_blocks)
    runner = ModelRunner(model, shape, ops, capacity, num_rows, max_tokens)
    logger.info(
        "loaded %s: %s kernels, %d threads, max_model_len %d, KV pool of %d tokens (up to %d MiB)",
        *(settings.model, ops.name, threads, capacity.max_model_len, pool_tokens),
        capacity.num_blocks * block_bytes >> 20,
    )
    scheduler = Scheduler(capacity.num_blocks, num_rows, max_tokens, settings.enable_prefix_caching)
    return Worker(scheduler, runner, capacity.max_model_len)


def _choose_ops(settings: Settings, cache_dtype: torch.dtype, threads: int) -> Ops[Any]:
    if settings.kernels == "reference":
        return ReferenceOps(cache_dtype)
    return CpuOps(cache_dtype, threads, None if settings.kernels == "auto" else settings.kernels)
