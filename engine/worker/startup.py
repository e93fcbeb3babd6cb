"""Builds a worker from settings: picks the device, loads the weights and sizes the cache."""

import logging

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import ModelDescription, ModelFiles
from continuo.configs.settings import Settings
from continuo.engine.grammars import GrammarCompiler
from continuo.engine.models.loader import weight_bytes
from continuo.engine.models.rope import log_long_rope
from continuo.engine.worker.capacity import Capacity, fit_capacity, wanted_capacity
from continuo.engine.worker.draft_model import DraftModel
from continuo.engine.worker.intake import Intake
from continuo.engine.worker.loading import LoadedModel, load_model
from continuo.engine.worker.platforms import choose_platform
from continuo.engine.worker.resources import usable_cores
from continuo.engine.worker.runner import ModelRunner
from continuo.engine.worker.worker import Worker
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.scoring import Scorer
from continuo.managers.scheduler.step import Admission, Step
from continuo.managers.speculation.lookup import PromptLookup
from continuo.managers.speculation.speculator import Proposer, Speculator
from continuo.managers.structured.guide import Guide

logger = logging.getLogger(__name__)

_BITS: dict[str | None, int] = {"int8": 8, "int4": 4}


def start_worker(settings: Settings, description: ModelDescription, files: ModelFiles) -> Worker:
    shape, platform = files.shape, choose_platform(settings, files.shape)
    wanted = wanted_capacity(settings, shape, platform.default_max_tokens)
    config = None if shape.pooling else settings.speculative_config
    sources = [(files, _BITS.get(settings.quantization))]  # the model, and then any draft model
    if config and files.draft:
        sources.append((files.draft, _BITS.get(config.quantization or settings.quantization)))
    sizes = [weight_bytes(source.shape, platform.weight_dtype, bits) for source, bits in sources]
    platform.check_weights_fit(sum(sizes))
    models = [load_model(settings, source, platform, bits) for source, bits in sources]
    block_bytes = sum(cache.data.nbytes for own in models for cache in own.model.new_state(1, 1).caches)
    step_tokens = platform.speculative_step_tokens if config else 0
    room = platform.room_for_cache(lambda: [run_largest_step(model, wanted.widened(step_tokens)) for model in models])
    capacity = fit_capacity(settings, wanted, block_bytes, room)
    log_long_rope(shape.rope, capacity.max_model_len)
    images = None
    if shape.vision and (tower := models[0].tower):
        from continuo.engine.worker.image_queue import ImageQueue

        images = ImageQueue(tower, shape.vision, platform.ops.device)
    runner = ModelRunner(models[0], capacity.widened(step_tokens), images.features_of if images else None)
    drafting = [ModelRunner(model, capacity.widened(step_tokens)) for model in models[1:]]
    logger.info(
        "loaded %s: %s, up to %d MiB of weights, max_model_len %d, KV pool of %d tokens (up to %d MiB)",
        *(settings.model, platform.description, sum(sizes) >> 20, capacity.max_model_len),
        *(capacity.num_blocks * BLOCK_SIZE, capacity.num_blocks * block_bytes >> 20),
    )
    room_in_scheduler = (capacity.num_blocks, capacity.num_rows, capacity.max_tokens)
    scheduler = Scheduler(*room_in_scheduler, settings.enable_prefix_caching, chunks=not shape.needs_whole_prompts)
    speculator = None
    if config:
        proposer: Proposer = PromptLookup(config.lookup_lengths)
        if drafting:
            proposer = DraftModel(drafting[0], capacity.max_tokens, token_cost=sizes[1] / sizes[0])
        step_tokens = min(step_tokens, capacity.max_tokens)
        speculator = Speculator(scheduler, proposer, config.num_speculative_tokens, step_tokens, capacity.max_tokens)
    overlap = platform.overlaps if settings.async_scheduling is None else settings.async_scheduling
    compiler = GrammarCompiler(description, settings.threads or usable_cores())
    intake = Intake(scheduler, Guide(scheduler, description.num_token_ids, compiler.fill_masks), compiler, images)
    scorer = Scorer(scheduler, capacity.widened(step_tokens).max_samples)
    return Worker(scheduler, intake, scorer, runner, capacity.max_model_len, overlap, speculator)


def run_largest_step(model: LoadedModel, capacity: Capacity) -> ModelRunner:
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
