"""The 8-bit and 4-bit weight formats, in torch. cpu/native/quantized.h makes the same ones for its own layout.

Each output's weights are cut into groups of consecutive inputs, and a group has float16 scales of its own:

    8 bits, groups of 64:  weight = scale * level,           level from -127 to 127
    4 bits, groups of 32:  weight = scale * level + offset,  level from 0 to 15
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP_SIZES = {8: 64, 4: 32}
INSETS = (-0.2, 0.1, 0.4, 0.7)  # where a 4-bit grid may begin and end, in steps inside its group's range


class Quantized(NamedTuple):
    levels: Tensor  # int8 [outputs, groups, group size]; zeros pad the last group
    scales: Tensor  # float16 [outputs, groups, 1]
    offsets: Tensor  # likewise

    def restored(self, inputs: int) -> Tensor:
        return (self.levels * self.scales.float() + self.offsets).flatten(1)[:, :inputs]


Weight = Tensor | Quantized  # a checkpoint's own quantised weights have 4 bits, and fill whole groups


def shape_of(weight: Weight) -> tuple[int, int]:
    """Returns the number of outputs and of inputs."""
    if isinstance(weight, Quantized):
        return len(weight.levels), weight.levels.shape[1] * weight.levels.shape[2]
    return len(weight), weight.shape[1]


def rows_of(weight: Weight, index: slice | Tensor) -> Weight:
    return Quantized(*(part[index] for part in weight)) if isinstance(weight, Quantized) else weight[index]


def as_floats(weight: Weight) -> Tensor:
    return weight.restored(shape_of(weight)[1]) if isinstance(weight, Quantized) else weight


def bytes_per_weight(bits: int) -> float:
    return bits / 8 + 4 / GROUP_SIZES[bits]


def quantize(weight: Tensor, bits: int) -> Quantized:
    size = GROUP_SIZES[bits]
    groups = functional.pad(weight.float(), (0, -weight.shape[1] % size)).view(len(weight), -1, size)
    if bits == 8:
        scales = groups.abs().amax(2, keepdim=True) / 127
        offsets = torch.zeros_like(scales)
        least = -127
        most = 127
    else:
        scales, offsets = _fit_grids(groups)
        least = 0
        most = 15
    # In 16 bits, a scale must not shrink or become zero.
    scales = (scales * (1 + 2**-10) + 2**-24).half()
    offsets = offsets.half()
    return Quantized(((groups - offsets) / scales).round().clamp(least, most).to(torch.int8), scales, offsets)


def _fit_grids(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds each group to several grids, fits a line to each rounding, and keeps the closest fit."""
    low, high = groups.aminmax(dim=2, keepdim=True)
    width = (high - low) / 15 + 1e-20
    mean = groups.mean(2, keepdim=True)
    scales = width
    offsets = low
    best_gain = torch.zeros_like(low)
    for below, above in itertools.product(INSETS, repeat=2):
        levels = ((groups - low - below * width) * (15 / (15 - below - above) / width)).round().clamp(0, 15)
        middle = levels.mean(2, keepdim=True)
        products = (levels * (groups - mean)).sum(2, keepdim=True)
        slope = products / (levels - middle).square().sum(2, keepdim=True)
        better = slope * products > best_gain
        scales = slope.where(better, scales)
        offsets = (mean - slope * middle).where(better, offsets)
        best_gain = (slope * products).where(better, best_gain)
    return scales, offsets
