"""Packs weights into the panels that the C++ kernels multiply. native/formats.h lists the formats."""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from continuo.kernels.cpu import interface
from continuo.kernels.cpu.arguments import DTYPE_CODES, PanelMatrix, Piece, argument, struct_array
from continuo.kernels.cpu.memory import Arena
from continuo.kernels.layouts import Quantized, joined
from continuo.kernels.quantize import Unrounded, Weight

# The formats that can hold each type of float, best first. Not every instruction set has them all.
_FLOAT_FORMATS = {
    torch.float32: ("float32",),
    torch.float16: ("words", "float16"),
    torch.bfloat16: ("compact", "words", "bfloat16"),
}


class MatrixPacker:
    def __init__(self, library: ctypes.CDLL, context: int) -> None:
        self._library = library
        self._context = context

    def pack(self, arena: Arena, parts: Sequence[Weight], bias: Tensor | None) -> PanelMatrix:
        """Neighbouring parts of one format become one piece of the matrix."""
        pieces = []
        first_output = 0
        for _, run in itertools.groupby(parts, _kind_of):
            piece = self._pack_piece(arena, list(run))
            if bias is not None:
                piece.bias[: piece.outputs] = bias[first_output : first_output + piece.outputs]
            first_output += piece.outputs
            pieces.append(piece)
        return PanelMatrix(tuple(pieces), struct_array(pieces), first_output, parts[0].shape[1])

    def _pack_piece(self, arena: Arena, parts: list[Any]) -> Piece:
        first = parts[0]
        outputs = sum(part.shape[0] for part in parts)
        inputs = first.shape[1]
        names = _FLOAT_FORMATS[first.dtype] if isinstance(first, Tensor) else (first.layout.name,)
        found = (
            self._library.continuo_find_format(self._context, interface.FormatName(name.encode())) for name in names
        )
        format_index = next(index for index in found if index >= 0)
        size = self._library.continuo_packed_bytes(format_index, outputs, inputs)
        padded_outputs = outputs + -outputs % self._library.continuo_panel_width()
        bias = arena.zeros(padded_outputs, dtype=torch.float32)
        piece = Piece(arena.zeros(size, dtype=torch.uint8), bias, outputs, inputs, format_index)

        if isinstance(first, Quantized):
            self._fill(piece, **joined(parts).map(Tensor.contiguous).arrays)
            return piece
        # Each row's address is listed, so that the parts need not be copied into one.
        floats = [(part if isinstance(part, Tensor) else part.weight).contiguous() for part in parts]
        rows = torch.cat([argument(part) + torch.arange(len(part)) * inputs * part.itemsize for part in floats])
        importance = first.importance if isinstance(first, Unrounded) else None
        self._fill(piece, rows=rows, dtype=DTYPE_CODES[floats[0].dtype], importance=importance)
        return piece

    def _fill(self, piece: Piece, **operands: Any) -> None:
        source = interface.Source(**{name: argument(operand) for name, operand in operands.items()})
        self._library.continuo_pack(self._context, argument(piece), source)


def _kind_of(part: Weight) -> object:
    if isinstance(part, Tensor):
        return part.dtype
    if isinstance(part, Unrounded):
        return part.layout.name, part.weight.dtype, id(part.importance)
    return part.layout.name
