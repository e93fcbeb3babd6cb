"""The table of rotations for each position."""

import numpy as np
import torch

from continuo.configs.model import ModelShape


def rope_table(shape: ModelShape, length: int) -> torch.Tensor:
    """[length, head_dim]: the cosines, then the sines."""
    # The angles are rounded to float32 as they were in training, which matters at long positions.
    angles = np.arange(length, dtype=np.float32)[:, None] * np.array(shape.rope_frequencies, np.float32)
    table = np.concatenate([np.cos(angles, dtype=np.float64), np.sin(angles, dtype=np.float64)], axis=1)
    return torch.from_numpy((table * shape.rope_scale).astype(np.float32))
