"""The table of rotations for each position."""

import logging

import numpy as np
import torch

from continuo.configs.model import ModelShape, Rope

logger = logging.getLogger(__name__)


def rope_table(rope: Rope, head_dim: int, length: int) -> torch.Tensor:
    """[length, head_dim]: the cosines, then the sines. A pair with no frequency does not turn."""
    is_long = rope.long_frequencies and length > rope.short_length
    frequencies = np.array(rope.long_frequencies if is_long else rope.frequencies, np.float32)
    # The angles are rounded to float32 as they were in training, which matters at long positions.
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
    table = np.zeros((length, 2, head_dim // 2), np.float32)
    table[:, 0] = 1
    for half, function in enumerate((np.cos, np.sin)):
        table[:, half, : len(frequencies)] = function(angles, dtype=np.float64) * rope.scale
    return torch.from_numpy(table).flatten(1)


def log_long_rope(rope: Rope, length: int) -> None:
    if rope.long_frequencies and length > rope.short_length:
        advice = "--max-model-len %d gives the short ones, which transformers uses up to that length"
        logger.warning("every request uses LongRoPE's long factors. " + advice, rope.short_length)


def qkv_order(shape: ModelShape) -> torch.Tensor | None:
    """Where only part of a head turns, the order of outputs that puts each pair half a head apart, as the ops need."""
    dim, turning = shape.head_dim, 2 * len(shape.rope.frequencies)
    if turning in (0, dim):
        return None
    turned, still = torch.arange(turning).view(2, -1), torch.arange(turning, dim).view(2, -1)
    order = torch.arange((shape.num_heads + 2 * shape.num_kv_heads) * dim).view(-1, dim)
    order[: -shape.num_kv_heads] = order[: -shape.num_kv_heads, torch.cat([turned, still], 1).flatten()]
    return order.flatten()
