"""Rotary position embeddings (RoPE): the table of cosines and sines, and the order of a head's dimensions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.configs.layers import Rope
from continuo.kernels.ops import Rotation


def rotation_for(rope: Rope, length: int, device: torch.device) -> Rotation:
    """Returns the rotation with a row for each position.

    With LongRoPE, `short_length` rows for short sequences come first, and then `length` rows for long ones.
    """
    positions = np.arange(length)[:, None]
    if rope.long_frequencies:
        short = _cos_sin(np.arange(rope.short_length)[:, None], rope.frequencies, rope.scale)
        return Rotation(torch.cat([short, _cos_sin(positions, rope.long_frequencies, rope.scale)]).to(device))
    query_scales = None
    if rope.query_scaling:
        beta, period = rope.query_scaling
        query_scales = (1 + beta * torch.log1p(torch.arange(length) // period)).to(device)
    return Rotation(_cos_sin(positions, rope.frequencies, rope.scale).to(device), query_scales=query_scales)


def table_at(rope: Rope, coordinates: NDArray[np.int64]) -> Tensor:
    """Returns a table's rows for positions that have several coordinates, given as [tokens, axes]."""
    return _cos_sin(coordinates[:, rope.axes], rope.frequencies, rope.scale)


def _cos_sin(positions: NDArray[np.int64], frequencies: tuple[float, ...], scale: float) -> Tensor:
    # The angles are rounded to float32 as they were in training, which matters at long positions.
    angles = positions.astype(np.float32) * np.array(frequencies, np.float32)
    table = np.empty((len(angles), 2, len(frequencies)), np.float32)
    table[:, 0] = np.cos(angles, dtype=np.float64) * scale
    table[:, 1] = np.sin(angles, dtype=np.float64) * scale
    return torch.from_numpy(table).flatten(1)


def head_order(rope: Rope | None, head_dim: int) -> Tensor:
    """Returns the order in which a query's or key's dimensions are loaded.

    The ops rotate dimensions that lie half a head apart, so each pair is moved there. A score does not depend on the
    order, as long as queries and keys have the same.
    """
    if rope is None:
        return torch.arange(head_dim)
    rotated = torch.arange(rope.rotary_dim)
    if rope.layout == "interleaved":
        pairs = rotated.view(-1, 2).T
    else:
        num_parts = len(set(rope.axes)) if rope.layout == "halves_by_axis" else 1
        pairs = rotated.view(num_parts, 2, -1).transpose(0, 1).flatten(1)
    return torch.cat([pairs, torch.arange(rope.rotary_dim, head_dim).view(2, -1)], 1).flatten()
