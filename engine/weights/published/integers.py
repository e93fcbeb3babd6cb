"""Integer levels of 4 or 8 bits, as AWQ, GPTQ and compressed-tensors store them. All mean scale * (level - zero)."""

import torch
from torch import Tensor

from continuo.engine.weights.published.scales import Grid, nibbles, padded
from continuo.kernels.layouts import LAYOUTS, Quantized
from continuo.kernels.quantize import Stored

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs
_GROUP = LAYOUTS["q4_0"].group
_HALF_ERROR = 2**-10


def integer_matrix(levels: Tensor, scales: Grid, zeros: Tensor | None, bits: int) -> Stored:
    """Keeps the levels if a layout can hold them, and otherwise returns float32.

    `levels` are unsigned bytes. `zeros` is like the scales' values, or None if each is the middle level.
    """
    middle = 2 ** (bits - 1)
    inputs = levels.shape[1]
    is_symmetric = zeros is None or bool((zeros == middle).all())
    offsets = Grid(-scales.values * (middle if zeros is None else zeros), scales.groups)
    by_group = _in_float16(scales)
    if by_group is not None and is_symmetric:
        return Quantized(LAYOUTS[f"q{bits}_0"], inputs, padded(levels, _GROUP), by_group)
    if by_group is not None and bits == 4 and (offsets_by_group := _in_float16(offsets)) is not None:
        return Quantized(LAYOUTS["q4_1"], inputs, padded(levels, _GROUP), by_group, offsets_by_group)
    return offsets.by_input().addcmul_(levels, scales.by_input())


def _in_float16(grid: Grid) -> Tensor | None:
    """Returns a value for each of the layouts' groups, unless they differ inside one or lie outside float16's range."""
    values = grid.by_run(_GROUP)
    if values is None:
        return None
    halves = values.half()
    sizes = values.abs()
    # A scale far below the others may be subnormal: its weights are too small for their error to count.
    return halves if ((halves - values).abs() <= _HALF_ERROR * sizes.clamp(min=sizes.mean())).all() else None


def unpack(words: Tensor, bits: int) -> Tensor:
    """Splits integers into unsigned values of 4 or 8 bits, along the last axis and lowest bits first."""
    return nibbles(words) if bits == 4 else words.contiguous().view(torch.uint8)


def unpack_awq(words: Tensor) -> Tensor:
    return nibbles(words).view(len(words), -1, 8)[:, :, _AWQ_NIBBLES].flatten(1)
