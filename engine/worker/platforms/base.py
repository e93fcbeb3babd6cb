"""What differs between devices: the kernels, the defaults, and how memory is counted."""

import importlib.util
import logging
import os
import shutil
from collections.abc import Callable
from typing import Any, Protocol

import torch

from continuo.configs.model import ModelConfig
from continuo.configs.settings import EngineSettings
from continuo.engine.worker.platforms.capacity import MemoryBudget, gib
from continuo.engine.worker.platforms.resources import compute_threads, free_memory, trim_heap
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.ops import Ops
from continuo.kernels.reference import ReferenceOps
from continuo.managers.control_messages import DeviceAssignment

logger = logging.getLogger(__name__)


class Platform(Protocol):
    ops: Ops[Any]
    description: str
    default_max_tokens: int
    speculative_step_tokens: int  # drafts fill a step up to this; beyond it, tokens are no longer cheap
    overlaps: bool
    weight_dtype: torch.dtype

    def check_weights_fit(self, needed: int) -> None: ...

    def room_for_cache(self, largest_step: Callable[[], object]) -> MemoryBudget:
        """Called once the weights are loaded. `largest_step` runs one, and returns what must stay allocated."""

    def give_back_memory(self) -> None:
        """All that is no longer in use goes back to the system."""


def asked_dtype(settings: EngineSettings) -> torch.dtype | None:
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)


class CpuPlatform:
    default_max_tokens = 256
    speculative_step_tokens = 16
    overlaps = False

    def __init__(self, settings: EngineSettings, shape: ModelConfig, assignment: DeviceAssignment) -> None:
        threads, self._neighbours = compute_threads(settings, assignment), assignment.local_world_size
        self.weight_dtype = asked_dtype(settings) or getattr(torch, shape.stored_dtype)
        self.ops = _cpu_ops(
            settings, torch.float32 if asked_dtype(settings) == torch.float32 else torch.float16, threads
        )
        self.description = f"{self.ops.name} kernels, {threads} threads"

    def check_weights_fit(self, needed: int) -> None:
        if needed > (free := free_memory()):
            raise ValueError(
                f"only {gib(free)} of memory is free, and the weights need {gib(needed)}; "
                "a 16-bit --dtype or --quantization makes them smaller"
            )

    def room_for_cache(self, largest_step: Callable[[], object]) -> MemoryBudget:
        # The prefix cache fills whatever it is given, and the host's memory is shared with other programs.
        free = free_memory()
        account = f"{gib(free)} of memory is free after loading the model."
        return MemoryBudget(free, free // 2 // self._neighbours, 4 << 30, account)

    def give_back_memory(self) -> None:
        if isinstance(self.ops, CpuOps):
            self.ops.close_arena()
        trim_heap()


def _cpu_ops(settings: EngineSettings, narrow: torch.dtype, threads: int) -> Ops[Any]:
    if settings.kernels == "reference":
        return ReferenceOps(narrow)
    if settings.kernels != "triton":
        return CpuOps(narrow, threads, None if settings.kernels == "auto" else settings.kernels)
    if os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("without a GPU, --kernels triton needs TRITON_INTERPRET=1, and is only for testing")
    from continuo.kernels.cuda.ops import TritonOps

    # There is no graph to capture, but batches are still padded to their buckets.
    return TritonOps(torch.device("cpu"), narrow, 2, settings.deterministic, None if settings.enforce_eager else _as_is)


def _as_is(work: Callable[[], object]) -> Callable[[], object]:
    return work


def choose_platform(settings: EngineSettings, shape: ModelConfig, assignment: DeviceAssignment) -> Platform:
    if settings.kernels not in ("auto", "triton"):
        if settings.device == "cuda":
            raise ValueError(f"the {settings.kernels} kernels run on CPUs, not with --device cuda")
    elif settings.device != "cpu":
        if (obstacle := _why_not_cuda()) is None:
            from continuo.engine.worker.platforms.cuda import CudaPlatform

            return CudaPlatform(settings, shape, assignment)
        if settings.device == "cuda":
            raise ValueError(f"--device cuda cannot be used: {obstacle}")
        if torch.cuda.is_available():
            logger.warning("running on the CPU, because %s", obstacle)
    return CpuPlatform(settings, shape, assignment)


def _why_not_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "no GPU is visible"
    if torch.cuda.get_device_capability(0) < (8, 0):
        return f"the {torch.cuda.get_device_name(0)} is older than compute capability 8.0"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return None if has_compiler else "Triton needs a C compiler, and there is no gcc, clang or $CC"
