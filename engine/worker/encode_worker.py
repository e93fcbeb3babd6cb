"""A worker of the encode stage. It holds the vision tower and nothing else."""

import torch

from continuo.configs.settings import EngineSettings
from continuo.engine.pinning.models import load_pinned
from continuo.engine.weights.load import load_tower
from continuo.engine.worker.builder import BITS
from continuo.engine.worker.platforms.base import choose_platform
from continuo.engine.worker.rank_group import SINGLE_RANK
from continuo.engine.worker.vision.image_queue import ImageQueue
from continuo.engine.worker.worker import verdict_on
from continuo.managers.control_messages import (
    CommandResult,
    DeviceAssignment,
    SetWorkerState,
    WorkerCommand,
    WorkerState,
)


class EncodeWorker:
    def __init__(self, settings: EngineSettings, state: WorkerState, assignment: DeviceAssignment) -> None:
        self._settings, self._state = settings, state
        self.platform = choose_platform(settings, state.files.shape, assignment)
        self.images: ImageQueue | None = None
        if self.platform.ops.device.type == "cuda":
            torch.cuda.set_device(self.platform.ops.device)
        self._load()

    def obey(self, order: WorkerCommand) -> CommandResult:
        if not isinstance(order, SetWorkerState):
            return CommandResult()  # the workers that hold the whole model check an update
        before, self._state = self._state, order.state
        if before.files != self._state.files or not self._state.has_weights:
            self.images = None
            self.platform.give_back_memory()
        return verdict_on(self._load)

    def _load(self) -> None:
        files, vision = self._state.files, self._state.files.shape.vision
        if vision and self._state.has_weights and not self.images:
            bits = BITS.get(self._settings.quantization)
            tower = load_pinned(files, lambda pinned: load_tower(self._settings, pinned, self.platform, bits))
            self.images = ImageQueue(tower, vision, self.platform.ops.device, SINGLE_RANK)
