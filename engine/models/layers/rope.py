"""The table of rotations for each position."""

import numpy as np
import torch

from continuo.configs.model import ModelConfig, Rope


def rope_table(rope: Rope, head_dim: int, length: int) -> torch.Tensor:
    """Returns a row for each position: the cosines, then the sines. A pair with no frequency does not turn.

    With LongRoPE, `short_length` rows for short sequences come first, and then `length` rows for long ones.
    """
    if not rope.long_frequencies:
        return _rotations(rope.frequencies, rope.scale, head_dim, length)
    short = _rotations(rope.frequencies, rope.scale, head_dim, rope.short_length)
    return torch.cat([short, _rotations(rope.long_frequencies, rope.scale, head_dim, length)])


def _rotations(frequencies: tuple[float, ...], scale: float, head_dim: int, length: int) -> torch.Tensor:
    # The angles are rounded to float32 as they were in training, which matters at long positions.
    angles = np.arange(length, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)
    table = np.zeros((length, 2, head_dim // 2), np.float32)
    table[:, 0] = 1
    for half, function in enumerate((np.cos, np.sin)):
        table[:, half, : len(frequencies)] = function(angles, dtype=np.float64) * scale
    return torch.from_numpy(table).flatten(1)


def qkv_order(shape: ModelConfig) -> torch.Tensor | None:
    """Where only part of a head turns, the order of outputs that puts each pair half a head apart, as the ops need."""
    dim, turning = shape.head_dim, 2 * len(shape.rope.frequencies)
    if turning in (0, dim):
        return None
    turned, still = torch.arange(turning).view(2, -1), torch.arange(turning, dim).view(2, -1)
    order = torch.arange((shape.num_heads + 2 * shape.num_kv_heads) * dim).view(-1, dim)
    order[: -shape.num_kv_heads] = order[: -shape.num_kv_heads, torch.cat([turned, still], 1).flatten()]
    return order.flatten()
