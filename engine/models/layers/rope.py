"""Rotary position embeddings (RoPE): the table of cosines and sines, and the order of a head's dimensions."""

import numpy as np
import torch

from continuo.configs.model import ModelConfig, Rope


def rope_table(rope: Rope, head_dim: int, length: int) -> torch.Tensor:
    """Returns a row for each position: the cosines, then the sines. A pair with no frequency is not rotated.

    With LongRoPE, `short_length` rows for short sequences come first, and then `length` rows for long ones.
    """
    if not rope.long_frequencies:
        return _cos_sin(rope.frequencies, rope.scale, head_dim, length)
    short = _cos_sin(rope.frequencies, rope.scale, head_dim, rope.short_length)
    long = _cos_sin(rope.long_frequencies, rope.scale, head_dim, length)
    return torch.cat([short, long])


def _cos_sin(frequencies: tuple[float, ...], scale: float, head_dim: int, length: int) -> torch.Tensor:
    # The angles are rounded to float32 as they were in training, which matters at long positions.
    angles = np.arange(length, dtype=np.float32)[:, None] * np.array(frequencies, np.float32)
    table = np.zeros((length, 2, head_dim // 2), np.float32)
    table[:, 0] = 1
    table[:, 0, : len(frequencies)] = np.cos(angles, dtype=np.float64) * scale
    table[:, 1, : len(frequencies)] = np.sin(angles, dtype=np.float64) * scale
    return torch.from_numpy(table).flatten(1)


def qkv_order(model_config: ModelConfig) -> torch.Tensor | None:
    """Returns the order of the QKV matrix's rows for partial RoPE, or None if they keep their order.

    The ops rotate dimensions that lie half a head apart, so each rotated pair is moved there.
    """
    head_dim = model_config.head_dim
    rotary_dim = 2 * len(model_config.rope.frequencies)
    if rotary_dim in (0, head_dim):
        return None
    rotated = torch.arange(rotary_dim).view(2, -1)
    unrotated = torch.arange(rotary_dim, head_dim).view(2, -1)
    order_in_head = torch.cat([rotated, unrotated], 1).flatten()
    num_rotated_heads = model_config.num_heads + model_config.num_kv_heads  # the values come last, and keep their order
    order = torch.arange((num_rotated_heads + model_config.num_kv_heads) * head_dim).view(-1, head_dim)
    order[:num_rotated_heads] = order[:num_rotated_heads, order_in_head]
    return order.flatten()
