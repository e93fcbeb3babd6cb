"""FP8, MXFP4 and NVFP4 matrices. One that fits no layout of ours comes back as float32."""

import torch
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.engine.weights.published.scales import ScaledLevels, Shape, check_shape, nibbles, padded, scale_values
from continuo.kernels.layouts import E2M1, LAYOUTS, Quantized
from continuo.kernels.quantize import Stored

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_FP4_GROUPS = (16, 32)


def fp8_matrix(stored: ScaledLevels, shape: Shape) -> Stored:
    check_shape(stored.name, stored.levels.shape, shape)
    scales = stored.grid(shape)
    if stored.levels.dtype == torch.float8_e4m3fn:
        for layout in (LAYOUTS["fp8"], LAYOUTS["fp8_32"]):
            if (by_group := scales.by_run(layout.group)) is not None:
                codes = padded(stored.levels.view(torch.uint8), layout.group)
                _check_no_nan(f"the weight {stored.name}", codes)
                return Quantized(layout, shape[1], codes, by_group)
    return stored.levels.float().mul_(scales.by_input())


def fp4_matrix(stored: ScaledLevels, shape: Shape) -> Stored:
    """Reads two E2M1 codes from each byte. The type of the scales tells NVFP4 from MXFP4."""
    outputs, inputs = shape
    check_shape(stored.name, (len(stored.levels), 2 * stored.levels.shape[1]), shape)
    scales = stored.scales
    sizes = _FP4_GROUPS[1:] if scales.dtype in _EXPONENTS else _FP4_GROUPS
    group = next((size for size in sizes if scales.shape == (outputs, -(-inputs // size))), None)
    if group is None:
        raise BadInputError(
            f"{stored.scale_name} has shape {list(scales.shape)}, which does not fit a matrix of {list(shape)} in "
            f"groups of {' or '.join(map(str, sizes))}"
        )
    codes = nibbles(stored.levels)
    row_scales = _row_scales(stored, outputs)
    if scales.dtype == torch.float8_e4m3fn:
        if row_scales is None:
            raise BadInputError(f"{stored.name} is NVFP4, but has no weight_scale_2 or weight_global_scale beside it")
        return _nvfp4(stored, codes, group, row_scales)
    values = scale_values(stored.scale_name, scales)
    if scales.dtype in _EXPONENTS and row_scales is None:
        return Quantized(LAYOUTS["mxfp4"], inputs, padded(codes, group), scales.view(torch.uint8).contiguous())
    if scales.dtype in _EXPONENTS:
        raise BadInputError(f"{stored.name} has a global scale, as in NVFP4, but {stored.scale_name} is {scales.dtype}")
    values = values if row_scales is None else values * row_scales
    return torch.tensor(E2M1)[codes.int()].mul_(values.repeat_interleave(group, 1)[:, :inputs])


def _nvfp4(stored: ScaledLevels, codes: Tensor, group: int, row_scales: Tensor) -> Quantized:
    layout = LAYOUTS["nvfp4"]
    inputs = codes.shape[1]
    scales = stored.scales.view(torch.uint8).contiguous()
    _check_no_nan(f"the scale {stored.scale_name}", scales)
    if group != layout.group:
        scales = scales.repeat_interleave(group // layout.group, 1)
    return Quantized(layout, inputs, padded(codes, group), scales, block_scales=row_scales)


def _row_scales(stored: ScaledLevels, outputs: int) -> Tensor | None:
    """Returns the global scale as [outputs, 1]."""
    if stored.global_scales is None:
        return None
    values = stored.global_scales.flatten()
    if len(values) not in (1, stored.parts):
        raise BadInputError(f"{stored.name} has {len(values)} global scales, where one belongs")
    return values.repeat_interleave(outputs // len(values))[:, None]


def _check_no_nan(what: str, e4m3: Tensor) -> None:
    """The kernels would take a NaN for a number. Its two codes are the largest byte, unsigned and signed."""
    if e4m3.max() == 255 or e4m3.view(torch.int8).max() == 127:
        raise BadInputError(f"{what} holds NaN")
