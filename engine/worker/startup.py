"""Builds a worker from settings: picks the device, loads the weights and sizes the cache."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import ModelDescription, ModelFiles
from continuo.configs.settings import Settings
from continuo.engine.grammars import GrammarCompiler
from continuo.engine.models.decoder import Decoder, weight_bytes
from continuo.engine.worker.capacity import Capacity, fit_capacity, wanted_capacity
from continuo.engine.worker.draft_model import DraftModel
from continuo.engine.worker.intake import Intake
from continuo.engine.worker.platforms import asked_dtype, choose_platform
from continuo.engine.worker.resources import usable_cores
from continuo.engine.worker.runner import ModelRunner
from continuo.engine.worker.weights import RandomWeights, SafetensorsWeights
from continuo.engine.worker.worker import Worker
from continuo.kernels.ops import Ops
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.scoring import Scorer
from continuo.managers.scheduler.step import Admission, Step
from continuo.managers.speculation.lookup import PromptLookup
from continuo.managers.speculation.speculator import Proposer, Speculator
from continuo.managers.structured.guide import Guide

logger = logging.getLogger(__name__)

_BITS = {None: None, "int8": 8, "int4": 4}


def start_worker(settings: Settings, description: ModelDescription, files: ModelFiles) -> Worker:
    platform = choose_platform(settings, files.shape)
    wanted = wanted_capacity(settings, files.shape.max_positions, platform.default_max_tokens)
    config = settings.speculative_config
    sources = [(files, _BITS[settings.quantization])]  # the model, and then any draft model
    if config and files.draft:
        sources.append((files.draft, _BITS[config.quantization or settings.quantization]))
    sizes = [weight_bytes(source.shape, platform.weight_dtype, bits) for source, bits in sources]
    platform.check_weights_fit(sum(sizes))
    models = [_load_model(settings, source, platform.ops, bits) for source, bits in sources]
    block_bytes = sum(map(_block_bytes, models))
    step_tokens = platform.speculative_step_tokens if config else 0
    room = platform.room_for_cache(lambda: [run_largest_step(model, wanted.widened(step_tokens)) for model in models])
    capacity = fit_capacity(settings, wanted, block_bytes, room)
    runner, *drafting = (ModelRunner(model, capacity.widened(step_tokens)) for model in models)
    logger.info(
        "loaded %s: %s, up to %d MiB of weights, max_model_len %d, KV pool of %d tokens (up to %d MiB)",
        *(settings.model, platform.description, sum(sizes) >> 20, capacity.max_model_len),
        *(capacity.num_blocks * BLOCK_SIZE, capacity.num_blocks * block_bytes >> 20),
    )
    scheduler = Scheduler(capacity.num_blocks, capacity.num_rows, capacity.max_tokens, settings.enable_prefix_caching)
    speculator = None
    if config:
        proposer: Proposer = PromptLookup(config.lookup_lengths)
        if drafting:
            proposer = DraftModel(drafting[0], capacity.max_tokens, token_cost=sizes[1] / sizes[0])
        step_tokens = min(step_tokens, capacity.max_tokens)
        speculator = Speculator(scheduler, proposer, config.num_speculative_tokens, step_tokens, capacity.max_tokens)
    overlap = platform.overlaps if settings.async_scheduling is None else settings.async_scheduling
    compiler = GrammarCompiler(description, settings.threads or usable_cores())
    intake = Intake(scheduler, Guide(scheduler, description.num_token_ids, compiler.fill_masks), compiler)
    scorer = Scorer(scheduler, capacity.widened(step_tokens).max_samples)
    return Worker(scheduler, intake, scorer, runner, capacity.max_model_len, overlap, speculator)


def _load_model(settings: Settings, files: ModelFiles, ops: Ops[Any], bits: int | None) -> Decoder[Any]:
    if settings.load_format == "dummy":
        logger.warning("the weights are random (--load-format dummy), so the output means nothing")
        return Decoder(files.shape, ops, RandomWeights(files.shape, asked_dtype(settings), ops.device), bits)
    with SafetensorsWeights(Path(os.fsdecode(files.folder)), asked_dtype(settings)) as weights:
        model = Decoder(files.shape, ops, weights, bits)
    if weights.unread:
        logger.warning(
            "the model has no use for %d stored tensors, such as %s", len(weights.unread), min(weights.unread)
        )
    return model


def _block_bytes(model: Decoder[Any]) -> int:
    shape = model.shape
    return shape.num_layers * model.ops.new_kv_cache(1, shape.num_kv_heads, shape.head_dim).data.nbytes


def run_largest_step(model: Decoder[Any], capacity: Capacity) -> ModelRunner:
    """Every row, token and sample, all on one block. Returns the runner, whose buffers count too."""
    rows = np.arange(capacity.num_rows)
    counts = np.minimum((capacity.max_tokens + rows) // len(rows), capacity.max_model_len - 1).clip(1)
    sampling = Sampling(seed=0, max_tokens=1)
    admissions = tuple(Admission(row, np.zeros(n, np.int32), n, 0, sampling) for row, n in enumerate(counts.tolist()))
    scored = np.diff(np.minimum((counts - 1).cumsum(), capacity.max_samples - len(rows)), prepend=0)
    samples = counts < capacity.max_model_len
    step = Step(admissions, np.empty((0, 3), np.int64), rows, rows, rows * 0, counts, samples, scored=scored)
    runner = ModelRunner(model, capacity, record=False)
    runner.sample(step, *runner.forward(step))()
    return runner
