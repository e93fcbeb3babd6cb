"""Chooses the device, dtype and threads of a built-in plugin's torch model."""

from typing import Literal

import torch

from continuo.configs.errors import BadInputError
from continuo.engine.worker.platforms.resources import usable_cores

DType = Literal["auto", "float32", "bfloat16", "float16"]


def set_up(device: str, dtype: DType, threads: int | None, on_gpu: torch.dtype) -> tuple[torch.device, torch.dtype]:
    """Sets torch's thread count, and returns the device and dtype. `on_gpu` is the dtype that "auto" means there."""
    torch.set_num_threads(threads or usable_cores())
    try:
        chosen = torch.device(_best_device() if device == "auto" else device)
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError) as error:
        raise BadInputError(f"the device {device!r} cannot be used: {error}") from None
    if dtype != "auto":
        return chosen, getattr(torch, dtype)
    return chosen, torch.float32 if chosen.type == "cpu" else on_gpu


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
