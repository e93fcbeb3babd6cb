"""Lays a matrix's stored scales over its weights, whether they are by tensor, channel, group or block."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from continuo.configs.errors import BadInputError

Shape = tuple[int, int]  # outputs and inputs


class Grid(NamedTuple):
    """Scales or zero points."""

    values: Tensor  # float32 [outputs, groups]
    groups: Tensor  # each input's group

    def by_input(self) -> Tensor:
        return self.values[:, self.groups]

    def by_run(self, length: int) -> Tensor | None:
        """Returns the value for each run of so many inputs, or None if it changes inside a run."""
        firsts = self.groups[::length]
        is_even = torch.equal(self.groups, firsts.repeat_interleave(length)[: len(self.groups)])
        return self.values[:, firsts] if is_even else None


@dataclass(frozen=True, slots=True)
class ScaledLevels:
    """One matrix's tensors, as they are stored."""

    name: str  # of the levels
    levels: Tensor  # a row for each output
    scale_name: str
    scales: Tensor
    block: Shape | None = None  # as the config has it
    global_scales: Tensor | None = None  # NVFP4's second factor: one, or one for each part
    parts: int = 1  # equal runs of outputs that may have been quantised apart, as an expert's gate and up are

    def grid(self, shape: Shape) -> Grid:
        return spread(self.scale_name, scale_values(self.scale_name, self.scales), shape, self.block, self.parts)


def scale_values(name: str, stored: Tensor) -> Tensor:
    """Returns scales in float32. Bytes are exponents, as the MX formats store them."""
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    if not stored.is_floating_point():
        raise BadInputError(f"the scale {name} is stored as {stored.dtype}, which is not supported")
    values = stored.float()
    check_finite(f"the scale {name}", values)
    return values


def spread(name: str, stored: Tensor, shape: Shape, block: Shape | None, parts: int = 1) -> Grid:
    """Gives each output its row of values. They are for `block`s, for the whole matrix, or for groups in each row."""
    outputs, inputs = shape
    values = stored.float()
    if values.ndim < 2:
        values = values.reshape(-1, 1)
    elif values.ndim == 4:  # ModelOpt keeps an axis of length 1 for the inside of each block
        values = values.squeeze((1, 3))
    tiles = [*([block] if block else []), shape, (1, max(inputs // max(values.shape[1], 1), 1))]
    for count in range(1, parts + 1):
        height = outputs // count
        for tall, wide in tiles:
            rows = -(-height // tall)
            if values.shape == (count * rows, -(-inputs // wide)):
                row_of_output = (rows * torch.arange(count)[:, None] + torch.arange(height) // tall).flatten()
                return Grid(values[row_of_output], torch.arange(inputs) // wide)
    in_blocks = f" in blocks of {list(block)}" if block else ""
    raise BadInputError(
        f"{name} has shape {list(stored.shape)}, which does not fit a matrix of {list(shape)}{in_blocks}"
    )


def padded(codes: Tensor, group: int) -> Tensor:
    """Fills each row's last group."""
    missing = -codes.shape[1] % group
    return functional.pad(codes, (0, missing)) if missing else codes.contiguous()


def nibbles(packed: Tensor) -> Tensor:
    """Splits bytes along the last axis, with the low half of each first."""
    pairs = packed.contiguous().view(torch.uint8).short()  # a word for each, which is several times as fast as striding
    pairs |= pairs << 4
    return pairs.bitwise_and_(0x0F0F).view(torch.uint8)


def check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise BadInputError(f"the weight {name} has shape {list(found)}, but the config implies {list(wanted)}")


def check_finite(what: str, values: Tensor) -> None:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
        raise BadInputError(f"{what} holds NaN or infinity")
