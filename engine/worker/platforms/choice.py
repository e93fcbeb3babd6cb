"""Picks the platform that the settings ask for and the machine can run."""

import importlib.util
import logging
import os
import shutil

import torch

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.engine.worker.platforms.base import Platform
from continuo.engine.worker.platforms.cpu import CpuPlatform
from continuo.managers.control_messages import DeviceAssignment

logger = logging.getLogger(__name__)

_GPU_KERNELS = ("auto", "triton")


def choose_platform(settings: EngineSettings, config: ModelConfig, assignment: DeviceAssignment) -> Platform:
    """Returns the GPU's platform if it can be used and the settings allow it, and otherwise the CPU's."""
    if uses_cuda(settings):
        from continuo.engine.worker.platforms.cuda import CudaPlatform  # it imports Triton

        return CudaPlatform(settings, config, assignment)
    if settings.kernels in _GPU_KERNELS and settings.device == "auto" and torch.cuda.is_available():
        logger.warning("running on the CPU, because %s", _why_not_cuda())
    return CpuPlatform(settings, config, assignment)


def uses_cuda(settings: EngineSettings) -> bool:
    """Tells whether a worker on this machine runs on a GPU. Raises `BadInputError` if it must, and cannot."""
    if settings.device == "cpu":
        return False
    if settings.kernels not in _GPU_KERNELS:
        if settings.device == "cuda":
            raise BadInputError(f"the {settings.kernels} kernels run on CPUs, not with --device cuda")
        return False
    obstacle = _why_not_cuda()
    if obstacle and settings.device == "cuda":
        raise BadInputError(f"--device cuda cannot be used: {obstacle}")
    return obstacle is None


def _why_not_cuda() -> str | None:
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "no GPU is visible"
    if torch.cuda.get_device_capability(0) < (8, 0):
        return f"the {torch.cuda.get_device_name(0)} is older than compute capability 8.0"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is no gcc, clang or $CC"
    return None
