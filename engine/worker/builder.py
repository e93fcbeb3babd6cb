"""The steps of building a worker: load the weights, size the cache, and put the parts together."""

import logging
from dataclasses import dataclass

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import ModelDescription
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.models.parallel import NO_TP
from continuo.engine.weights.load import LoadedModel, expected_bytes, load_model
from continuo.engine.worker.grammars import GrammarCompiler
from continuo.engine.worker.pending import PendingRequests
from continuo.engine.worker.platforms.base import choose_platform
from continuo.engine.worker.platforms.capacity import Capacity, MemoryBudget, fit_capacity, wanted_capacity
from continuo.engine.worker.platforms.resources import compute_threads
from continuo.engine.worker.rank_group import RankGroup
from continuo.engine.worker.runner.draft_model import DraftModel
from continuo.engine.worker.runner.runner import KvPool, ModelRunner, new_pool
from continuo.engine.worker.step_loop import StepLoop
from continuo.managers.control_messages import DeviceAssignment
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.prompt_logprobs import PromptLogprobs
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Admission, Step
from continuo.managers.speculation.lookup import PromptLookup
from continuo.managers.speculation.speculator import Proposer, Speculator
from continuo.managers.structured.masker import GrammarMasker

logger = logging.getLogger(__name__)

BITS: dict[str | None, int] = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Models:
    """The model, and then any draft model."""

    loaded: list[LoadedModel]
    sizes: list[int]  # in bytes


class WorkerBuilder:
    def __init__(
        self, settings: EngineSettings, description: ModelDescription, assignment: DeviceAssignment, peers: RankGroup
    ) -> None:
        self._settings, self._description, self._peers = settings, description, peers
        self._shape = shape = description.shape
        self.platform = platform = choose_platform(settings, shape, assignment)
        self._wanted = wanted_capacity(settings, shape, platform.default_max_tokens)
        self._drafting = None if shape.pooling else settings.speculative_config
        self._step_tokens = platform.speculative_step_tokens if self._drafting else 0
        self._compiler = GrammarCompiler(description, compute_threads(settings, assignment))

    def load(self, files: ModelFiles) -> Models:
        settings, platform = self._settings, self.platform
        sources = [(files, BITS.get(settings.quantization), self._peers.shards)]
        if self._drafting and files.draft:  # whole on each rank: it is small, and its heads may not split
            sources.append((files.draft, BITS.get(self._drafting.quantization or settings.quantization), NO_TP))
        sizes = [expected_bytes(part, platform.weight_dtype, bits) // shards.size for part, bits, shards in sources]
        platform.check_weights_fit(sum(sizes))
        return Models([load_model(settings, own, platform, bits, shards) for own, bits, shards in sources], sizes)

    def capacity(self, models: Models) -> Capacity:
        settings, platform, largest = self._settings, self.platform, self._wanted.widened(self._step_tokens)
        block_bytes = sum(cache.data.nbytes for own in models.loaded for cache in own.model.new_state(1, 1).caches)
        room = platform.room_for_cache(lambda: [run_largest_step(model, largest) for model in models.loaded])
        rooms = self._peers.exchange([room.most, room.most_by_default, room.usual])
        most, most_by_default, usual = map(min, zip(*rooms, strict=True))
        capacity = fit_capacity(
            settings, self._wanted, block_bytes, MemoryBudget(most, most_by_default, usual, room.account)
        )
        ranks = f", on each of {self._peers.shards.size} ranks" * (self._peers.shards.size > 1)
        logger.info(
            "loaded %s: %s, up to %d MiB of weights, max_model_len %d, KV pool of %d tokens (up to %d MiB)%s",
            *(settings.model, platform.description, sum(models.sizes) >> 20, capacity.max_model_len),
            *(capacity.num_blocks * BLOCK_SIZE, capacity.num_blocks * block_bytes >> 20, ranks),
        )
        return capacity

    def scheduler(self, capacity: Capacity) -> Scheduler:
        sizes = (capacity.num_blocks, capacity.num_rows, capacity.max_tokens)
        return Scheduler(
            *sizes,
            prefix_caching=self._settings.enable_prefix_caching,
            chunks=not self._shape.needs_whole_prompts,
            short_length=self._shape.rope.short_length,
        )

    def pools(self, models: Models, capacity: Capacity) -> list[KvPool]:
        routes = (self._settings.enable_return_routed_experts, False)
        return [
            new_pool(own.model, capacity.num_blocks, keeps) for own, keeps in zip(models.loaded, routes, strict=False)
        ]

    def worker(self, models: Models, capacity: Capacity, pools: list[KvPool], scheduler: Scheduler) -> StepLoop:
        settings, main, widened = self._settings, models.loaded[0], capacity.widened(self._step_tokens)
        images = None
        if self._shape.vision and main.tower:
            from continuo.engine.worker.vision.image_queue import ImageQueue

            images = ImageQueue(main.tower, self._shape.vision, self.platform.ops.device, self._peers)
        runner = ModelRunner(main, widened, pools[0], images.features_of if images else None)
        guide = GrammarMasker(scheduler, self._description.num_token_ids, self._compiler.fill_masks)
        intake = PendingRequests(scheduler, guide, self._compiler, images, self._peers)
        overlap = self.platform.overlaps if settings.async_scheduling is None else settings.async_scheduling
        speculator = self._speculator(models, capacity, pools, scheduler)
        return StepLoop(scheduler, intake, PromptLogprobs(scheduler, widened.max_samples), runner, overlap, speculator)

    def _speculator(
        self, models: Models, capacity: Capacity, pools: list[KvPool], scheduler: Scheduler
    ) -> Speculator | None:
        if not (config := self._drafting):
            return None
        proposer: Proposer = PromptLookup(config.lookup_lengths)
        if models.loaded[1:]:
            runner = ModelRunner(models.loaded[1], capacity.widened(self._step_tokens), pools[1])
            proposer = DraftModel(runner, capacity.max_tokens, token_cost=models.sizes[1] / models.sizes[0])
        step_tokens = min(self._step_tokens, capacity.max_tokens)
        return Speculator(scheduler, proposer, config.num_speculative_tokens, step_tokens, capacity.max_tokens)


def run_largest_step(model: LoadedModel, capacity: Capacity) -> ModelRunner:
    """Every row, token and sample, all on one block. Returns the runner, whose buffers count too."""
    rows = np.arange(capacity.num_rows)
    counts = np.minimum((capacity.max_tokens + rows) // len(rows), capacity.max_model_len - 1).clip(1)
    sampling = Sampling(seed=0, max_tokens=1)
    admissions = tuple(Admission(row, np.zeros(n, np.int32), n, 0, sampling) for row, n in enumerate(counts.tolist()))
    scored = np.diff(np.minimum((counts - 1).cumsum(), capacity.max_samples - len(rows)), prepend=0)
    samples = counts < capacity.max_model_len
    step = Step(admissions, np.empty((0, 3), np.int64), rows, rows, rows * 0, counts, samples, scored=scored)
    runner = ModelRunner(model, capacity, new_pool(model.model, capacity.num_blocks), record=False)
    runner.sample(step, *runner.forward(step))()
    return runner
