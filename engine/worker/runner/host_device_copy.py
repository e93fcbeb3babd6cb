"""Moves small arrays between the host and the device without waiting for the device."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


def copy_to(target: Tensor, values: Array) -> None:
    """Copies `values`, which must have the target's type. The caller may change them as soon as this returns."""
    target.copy_(_staged(values, target.device), non_blocking=True)


def upload(values: Array, device: torch.device) -> Tensor:
    """Returns `values` as a tensor on the device. On a CPU it shares their memory."""
    return _staged(values, device).to(device, non_blocking=True)


def scatter_rows(target: Tensor, rows: Array, values: Array) -> None:
    """Does `target[rows] = values`."""
    target.index_copy_(0, upload(rows, target.device), upload(values, target.device))


def start_download(source: Tensor) -> Callable[[], Array]:
    """Starts a copy to the host. Returns a function that waits for it, and not for work that was launched later."""
    if not source.is_cuda:
        return source.numpy
    host = torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source, non_blocking=True)
    copied = torch.cuda.current_stream(source.device).record_event()

    def wait() -> Array:
        copied.synchronize()
        return host.numpy()

    return wait


def _staged(values: Array, device: torch.device) -> Tensor:
    # A copy from pageable memory waits for the stream. torch reuses pinned memory only once its copy has run.
    host = torch.from_numpy(values)
    return host.pin_memory() if device.type == "cuda" else host
