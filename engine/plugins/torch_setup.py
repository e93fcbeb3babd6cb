"""Where a built-in plugin's torch model runs."""

from typing import Literal

import torch

from continuo.engine.worker.platforms.resources import usable_cores

DType = Literal["auto", "float32", "bfloat16", "float16"]


def set_up(device: str, dtype: DType, threads: int | None, on_gpu: torch.dtype) -> tuple[torch.device, torch.dtype]:
    torch.set_num_threads(threads or usable_cores())
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device)
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"the device {device!r} cannot be used: {error}") from None
    usual = torch.float32 if chosen.type == "cpu" else on_gpu
    return chosen, usual if dtype == "auto" else getattr(torch, dtype)
