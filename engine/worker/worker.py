"""A worker through its whole life: its weights change, and they and its KV cache are let go and taken up again."""

import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from continuo.configs.model import ModelDescription
from continuo.configs.settings import EngineSettings
from continuo.engine.pinning.models import load_pinned
from continuo.engine.weights.validate import check_update
from continuo.engine.worker.builder import Models, WorkerBuilder
from continuo.engine.worker.platforms.base import asked_dtype
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.rank_group import SINGLE_RANK, RankGroup
from continuo.engine.worker.runner.runner import KvPool
from continuo.engine.worker.step_loop import StepLoop
from continuo.engine.worker.vision.encoder_cache import EncoderCache
from continuo.managers.control_messages import (
    CommandResult,
    DeviceAssignment,
    SetWorkerState,
    ValidateWeights,
    WorkerCommand,
    WorkerState,
)
from continuo.managers.messages import Abort, Submit, TokenBatch
from continuo.managers.scheduler.scheduler import Scheduler

_SURVIVABLE = (ValueError, OSError, MemoryError, torch.OutOfMemoryError)
_ONLY_SEAT = DeviceAssignment()


class Stores(NamedTuple):
    """What may travel between workers."""

    scheduler: Scheduler
    blocks: list[Tensor]  # each is [blocks, ...]
    features: EncoderCache
    feature_row: Tensor  # of no rows


class Worker:
    def __init__(
        self,
        settings: EngineSettings,
        description: ModelDescription,
        state: WorkerState,
        assignment: DeviceAssignment = _ONLY_SEAT,
        peers: RankGroup = SINGLE_RANK,
    ) -> None:
        self._settings, self._peers, self._state = settings, peers, state
        self._builder = WorkerBuilder(settings, description, assignment, peers)
        self._models: Models | None = None
        self._capacity: Capacity | None = None  # settled once, with the scheduler
        self._scheduler: Scheduler | None = None
        self._pools: list[KvPool] = []
        self._worker: StepLoop | None = None
        self.enter_thread()
        self._load()
        self._assemble()

    @property
    def max_model_len(self) -> int:
        """One that starts asleep is a replacement, and was told its length."""
        return self._capacity.max_model_len if self._capacity else self._settings.max_model_len or 0

    @property
    def has_work(self) -> bool:
        return bool(self._worker and self._worker.has_work)

    @property
    def num_blocks(self) -> int:
        return self._capacity.num_blocks if self._capacity else 0

    @property
    def device(self) -> torch.device:
        return self._builder.platform.ops.device

    def stores(self) -> Stores:
        """It must be awake."""
        assert self._worker
        assert self._scheduler
        pool, images, ops = self._pools[0], self._worker.intake.images, self._builder.platform.ops
        blocks = [cache.data for cache in pool.caches]
        if pool.routes is not None:
            blocks.append(torch.from_numpy(pool.routes.view(np.int16)).view(len(blocks[0]), -1))
        row = torch.empty(0, self._state.files.shape.hidden_size, dtype=ops.dtype, device=ops.device)
        return Stores(self._scheduler, blocks, images.cache if images else EncoderCache(), row)

    def finish_writing(self) -> None:
        """Before another thread fills freed blocks. A step in flight writes its routes only when it is committed."""
        if self._worker and self._pools[0].routes is not None:
            self._worker.commit()

    def enter_thread(self) -> None:
        """torch keeps the current GPU for each thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def progress(self) -> int:
        """See `Ops.progress`."""
        return self._builder.platform.ops.progress()

    def handle(self, message: Submit | Abort | WorkerCommand) -> CommandResult | None:
        if isinstance(message, ValidateWeights):
            return self._together(lambda: self._check(message))
        if isinstance(message, SetWorkerState):
            self._let_go(message.state)
            return verdict if (verdict := self._together(self._load)).error else self._together(self._assemble)
        if self._worker:  # or else it is a late abort
            self._worker.handle(message)
        return None

    def step(self) -> TokenBatch | None:
        if self._worker:
            return self._worker.step()
        return self._scheduler.take_report() if self._scheduler else None

    def _let_go(self, state: WorkerState) -> None:
        before, self._state = self._state, state
        is_stale = state.files != before.files
        drops_weights = is_stale or not state.has_weights
        if self._scheduler and (is_stale or state.flushes != before.flushes or not state.has_cache):
            self._scheduler.pool.forget()
        if state.is_awake and not is_stale:
            return
        if self._worker:
            self._worker.commit()
        model = weakref.ref(self._models.loaded[0].model) if self._models and drops_weights else None
        self._worker = None
        self._models = None if drops_weights else self._models
        self._pools = self._pools if state.has_cache else []
        if not state.is_awake or (model and model()):
            _collect_cycles()
        self._builder.platform.give_back_memory()

    def _load(self) -> None:
        """Ranks compute together while they load, so one of them cannot begin again alone."""
        if self._state.has_weights and not self._models:
            self._models = load_pinned(self._state.files, self._builder.load, may_repeat=self._peers.shards.size == 1)

    def _check(self, order: ValidateWeights) -> CommandResult:
        """It also finds a lost draft or adapter, while the old weights can still go on serving."""
        dtype = asked_dtype(self._settings)
        return load_pinned(order.files, lambda files: check_update(files, order.num_new, dtype))

    def _assemble(self) -> None:
        builder, models = self._builder, self._models
        if models and self._state.has_cache and not self._worker:
            self._capacity = capacity = self._capacity or builder.capacity(models)
            self._scheduler = self._scheduler or builder.scheduler(capacity)
            self._pools = self._pools or builder.pools(models, capacity)
            self._worker = builder.worker(models, capacity, self._pools, self._scheduler)

    def _together(self, work: Callable[[], CommandResult | None]) -> CommandResult:
        return verdict_on(work, self._peers)


def verdict_on(work: Callable[[], CommandResult | None], peers: RankGroup = SINGLE_RANK) -> CommandResult:
    """It fails on every rank if it fails on one."""
    failure, verdict = None, None
    try:
        verdict = work()
    except _SURVIVABLE as error:
        failure = [(str(error) or repr(error)).encode(errors="replace").decode(), isinstance(error, ValueError)]
    failure = next(filter(None, peers.exchange(failure)), None)
    return CommandResult(str(failure[0]), bool(failure[1])) if failure else verdict or CommandResult()


def _collect_cycles() -> None:
    was_frozen = gc.get_freeze_count()  # as a worker process is, once it has loaded
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()
