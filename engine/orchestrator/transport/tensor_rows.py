"""Chosen rows of some tensors, and their bytes."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Bytes = NDArray[np.uint8]


class RowLayout(NamedTuple):
    """Of one row."""

    dtype: str
    shape: tuple[int, ...]


class TensorRows:
    """Row i is row `index[i]` of each tensor. The tensors must be contiguous, and may be on any device."""

    def __init__(self, tensors: Sequence[Tensor], index: Sequence[int] | None = None) -> None:
        self.layouts = [RowLayout(str(own.dtype), tuple(own.shape[1:])) for own in tensors]
        self._tables = [own.view(len(own), -1).view(torch.uint8) for own in tensors]
        self._index = np.array(range(len(tensors[0])) if index is None else index, np.int64)
        self._stream: Any = None
        if tensors[0].is_cuda:  # a stream of its own, which begins after the work that has been launched
            self._stream = torch.cuda.Stream(tensors[0].device)  # type: ignore[no-untyped-call]
            self._stream.wait_stream(torch.cuda.current_stream(tensors[0].device))

    def __len__(self) -> int:
        return len(self._index)

    def row_bytes(self, part: int) -> int:
        return self._tables[part].shape[1]

    def read(self, part: int, first: int, count: int, out: Bytes) -> None:
        table, index, out = self._tables[part], self._index[first : first + count], out.reshape(count, -1)
        if not table.is_cuda:  # numpy, since torch would wake a pool of threads beside the model's
            np.take(table.numpy(), index, 0, out, "clip")
            return
        with self._on_own_stream():
            torch.from_numpy(out).copy_(table[torch.from_numpy(index).to(table.device)])

    def write(self, part: int, first: int, count: int, data: Bytes) -> None:
        table, index, data = self._tables[part], self._index[first : first + count], data.reshape(count, -1)
        if not table.is_cuda:
            table.numpy()[index] = data
            return
        with self._on_own_stream():
            table.index_copy_(0, torch.from_numpy(index).to(table.device), torch.tensor(data, device=table.device))

    def _on_own_stream(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(torch.cuda.stream(self._stream))
        stack.callback(self._stream.synchronize)
        return stack
