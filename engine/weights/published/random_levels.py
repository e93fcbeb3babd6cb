"""Random matrices in the layouts of published checkpoints, for --load-format dummy."""

import math

import torch

from continuo.engine.weights.published.scales import Shape
from continuo.kernels.layouts import NUMBER_DTYPES, Layout, Quantized

_E4M3_BELOW_2 = 0b1011_1111  # a mask, which also leaves no NaN
_E4M3_ONE = 0b0011_1000
_E8M0_BIAS = 127


def random_levels(layout: Layout, shape: Shape, limit: float, generator: torch.Generator) -> Quantized:
    """Returns weights of up to about `limit` in size."""
    outputs, inputs = shape
    device = generator.device
    groups = -(-inputs // layout.group)
    words = torch.empty(outputs, groups * layout.group // 8, dtype=torch.int64, device=device)
    codes = words.random_(-(2**63), None, generator=generator).view(torch.uint8)
    is_fp8 = layout.bits == 8 and bool(layout.values)
    codes &= _E4M3_BELOW_2 if is_fp8 else 2**layout.bits - 1
    middle = 2 ** (layout.bits - 1)
    step = limit / (2 if is_fp8 else max(layout.values, default=middle))

    def filled(value: float, dtype: torch.dtype = NUMBER_DTYPES[layout.scale], width: int = groups) -> torch.Tensor:
        return torch.full((outputs, width), value, dtype=dtype, device=device)

    if layout.scale == "e4m3":
        return Quantized(layout, inputs, codes, filled(_E4M3_ONE), block_scales=filled(step, torch.float32, 1))
    if layout.scale == "e8m0":
        return Quantized(layout, inputs, codes, filled(_E8M0_BIAS + round(math.log2(step))))
    return Quantized(layout, inputs, codes, filled(step), filled(-middle * step) if layout.offset else None)
