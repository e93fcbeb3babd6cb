"""Rounds floats that compressed-tensors saved beside their scales, as that library does in each pass."""

import torch
from torch import Tensor

from continuo.configs.model import WeightScheme
from continuo.kernels.layouts import E2M1


def rounded(weight: Tensor, scales: Tensor, zeros: Tensor, scheme: WeightScheme) -> Tensor:
    """`scales` and `zeros` have a value for each weight."""
    return ((_levels(weight / scales + zeros, scheme) - zeros) * scales).to(weight.dtype)


def _levels(values: Tensor, scheme: WeightScheme) -> Tensor:
    if not scheme.is_float:
        half = 2 ** (scheme.bits - 1)
        return values.clamp(-half, half - 1).round()
    if scheme.bits == 8:
        limit = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-limit, limit).to(torch.float8_e4m3fn).to(values.dtype)
    values = values.clamp(min(E2M1), max(E2M1))
    steps = values.abs().clamp(min=1).log2().floor().exp2() / 2  # with one bit of mantissa
    return (values / steps).round() * steps
