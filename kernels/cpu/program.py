"""A list of native ops, and the activation buffers that they pass to one another."""

import ctypes
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.kernels.cpu.interface import HostCall
from continuo.kernels.ops import HostWork

# `Extent` in native/interface.h: which of a step's sizes counts a tensor's rows.
TOKENS = 0
SAMPLES = 1
_LINE_FLOATS = 16


class Program:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.handle = library.continuo_new_program()
        weakref.finalize(self, library.continuo_free_program, self.handle).atexit = False
        self._buffers: list[NDArray[np.float32]] = []
        self._unused: defaultdict[int, list[NDArray[np.float32]]] = defaultdict(list)
        self._extents: dict[int, int] = {}
        self._operands: list[Any] = []
        self.errors: list[BaseException] = []  # of a host call, which cannot raise through native code

    def new_activation(self, rows: int, width: int, extent: int) -> Tensor:
        """Returns a buffer for an op's output. Ops replay in order, so it is free once Python drops the tensor."""
        size = rows * width + _LINE_FLOATS
        unused = self._unused[size]
        if not unused:
            self._buffers.append(np.empty(size, np.float32))
            unused.append(self._buffers[-1])
        buffer = unused.pop()
        start = -buffer.ctypes.data // 4 % _LINE_FLOATS
        view = buffer[start : start + rows * width].reshape(rows, width)
        weakref.finalize(view, unused.append, buffer).atexit = False
        tensor = torch.from_numpy(view)
        self._extents[tensor.data_ptr()] = extent
        return tensor

    def extent_of(self, x: Tensor) -> int:
        return self._extents.get(x.data_ptr(), TOKENS)

    def host_call(self, work: HostWork, x: Tensor, out: Tensor) -> Any:
        source = self._alias(x)
        target = self._alias(out)
        errors = self.errors  # so that the callback does not keep the program alive

        def call(rows: int) -> None:
            try:
                if rows and not errors:
                    work(source[:rows], target[:rows])
            except BaseException as error:
                errors.append(error)

        return HostCall(call)

    def _alias(self, x: Tensor) -> Tensor:
        """Returns a tensor over the same memory that does not keep an activation's buffer from being reused."""
        if x.data_ptr() not in self._extents:
            return x
        memory = (ctypes.c_float * x.numel()).from_address(x.data_ptr())
        return torch.frombuffer(memory, dtype=torch.float32).view(x.shape)

    def keep(self, operand: Any) -> None:
        """Keeps an operand alive as long as the program, since native ops hold bare pointers."""
        if not (isinstance(operand, Tensor) and operand.data_ptr() in self._extents):
            self._operands.append(operand)
