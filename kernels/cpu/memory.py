"""Memory for weights, caches and activations: zeroed, on huge pages, and resident only once touched."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20
_ALIGNMENT = 64


def map_bytes(size: int) -> Tensor:
    """Returns `size` zeroed bytes, which go back to the system with the last view of them."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are a Linux option
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    return whole[start : start + size]


class Arena:
    """Lays tensors end to end, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._rest = self._before_last = torch.empty(0, dtype=torch.uint8)

    def zeros(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        taken = size + -size % _ALIGNMENT
        if taken > len(self._rest):
            self._rest = map_bytes(max(taken, _SLAB))
        self._before_last = self._rest
        piece = self._rest[:size]
        self._rest = self._rest[taken:]
        return piece.view(dtype).view(shape)

    def take_back_last(self) -> None:
        self._before_last[: len(self._before_last) - len(self._rest)] = 0
        self._rest = self._before_last
