"""Reads rows of a GGUF model's tensors, a chunk at a time.

The files are read and never mapped, so none of their pages counts as this process's memory.
"""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.index import FLOAT_TYPES, KEPT_TYPES, Index, StoredTensor, Swap
from continuo.engine.pinning.pins import open_file
from continuo.engine.weights.gguf_blocks import Bytes, check_finite, decode, widen
from continuo.kernels.layouts import LAYOUTS, Quantized
from continuo.kernels.quantize import Stored

Numbers = NDArray[np.int64]

_CHUNK_WEIGHTS = 1 << 20  # so that a chunk's arrays stay in the processor's cache


def swapped(values: NDArray[Any], swap: Swap | None) -> NDArray[Any]:
    return values if swap is None else values.reshape(-1, *swap).swapaxes(1, 2).reshape(values.shape)


class RowReader(ExitStack):
    """Use it in a `with` block."""

    def __init__(self, folder: Path, index: Index, widened_dtype: torch.dtype) -> None:
        super().__init__()
        self._folder = folder
        self._index = index
        self._widened_dtype = widened_dtype
        with ExitStack() as stack:
            paths = [index.path_in(folder, shard) for shard in range(len(index.shards))]
            self._files = [stack.enter_context(open_file(path)) for path in paths]
            self.enter_context(stack.pop_all())

    def read(self, name: str, member: int, rows: Numbers, column_swap: Swap | None = None) -> Stored:
        """Returns these rows of a tensor, or of one member of a stack, as a matrix."""
        tensor = self._index.tensors[name]
        if column_swap:  # of whole blocks, and so of bytes
            column_swap = (*column_swap[:2], column_swap[2] // tensor.block_size * tensor.block_bytes)
        scale = self.read(tensor.scale, 0, np.array([member])) if tensor.scale else torch.ones(1, 1)
        assert isinstance(scale, Tensor)
        step = math.ceil(_CHUNK_WEIGHTS / tensor.row_size)
        whole: Stored | None = None
        try:
            for start in range(0, len(rows), step):
                data = self._bytes_of(tensor, member * tensor.num_rows + rows[start : start + step])
                if name.endswith("norm.weight") and not data.any():
                    raise BadInputError("is all zeros, as an unfinished download leaves it")
                chunk = self._decoded(tensor, swapped(data, column_swap), scale)
                if len(rows) <= step:
                    return chunk
                whole = _with_chunk(whole, chunk, start, len(rows))
        except BadInputError as error:
            path = self._index.path_in(self._folder, tensor.shard)
            raise BadInputError(f"{path} is corrupt: its tensor {name} {error}") from None
        assert whole is not None
        return whole

    def _bytes_of(self, tensor: StoredTensor, rows: Numbers) -> Bytes:
        first = int(rows.min())
        data = np.empty((int(rows.max()) + 1 - first, tensor.row_bytes), np.uint8)
        left = data.reshape(-1).data
        offset = tensor.offset + first * tensor.row_bytes
        while left:
            count = os.preadv(self._files[tensor.shard].fileno(), [left], offset)
            if not count:
                raise BadInputError("is cut short")
            left = left[count:]
            offset += count
        is_in_order = len(data) == len(rows) and (np.diff(rows) == 1).all()
        return data if is_in_order else data[rows - first]

    def _decoded(self, tensor: StoredTensor, data: Bytes, scale: Tensor) -> Stored:
        if tensor.type in FLOAT_TYPES:
            check_finite(data.view(f"u{tensor.block_bytes}"), tensor.type)
            return torch.from_numpy(data).view(getattr(torch, FLOAT_TYPES[tensor.type]))
        blocks = data.reshape(-1, tensor.block_bytes)
        if tensor.type not in KEPT_TYPES:
            return self._widened(torch.from_numpy(widen(tensor.type, blocks)).view(len(data), -1))
        arrays = {
            name: torch.from_numpy(array).view(len(data), -1) for name, array in decode(tensor.type, blocks).items()
        }
        if tensor.type == "NVFP4":
            arrays["block_scales"] = scale.repeat(len(data), 1)
        return Quantized(LAYOUTS[tensor.type.lower()], tensor.row_size, **arrays)

    def _widened(self, values: Tensor) -> Tensor:
        widened = values.to(self._widened_dtype)
        if not torch.stack(widened.aminmax()).isfinite().all():
            raise BadInputError("has a value that is not finite")
        return widened


def _with_chunk(whole: Stored | None, chunk: Stored, start: int, num_rows: int) -> Stored:
    """Copies a chunk into its place in a matrix, which the first chunk makes."""

    def allocated(array: Tensor) -> Tensor:
        return array.new_empty(num_rows, array.shape[1])

    def arrays_of(matrix: Stored) -> list[Tensor]:
        return [matrix] if isinstance(matrix, Tensor) else list(matrix.arrays.values())

    if whole is None:
        whole = allocated(chunk) if isinstance(chunk, Tensor) else chunk.map(allocated)
    for target, source in zip(arrays_of(whole), arrays_of(chunk), strict=True):
        target[start : start + len(source)] = source
    return whole
