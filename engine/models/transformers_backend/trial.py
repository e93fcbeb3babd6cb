"""The short sequence with which loading finds out how a model can be run."""

import math

import torch
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.kernels.ops import Batch

_LENGTH = 24
MAX_ERROR = 0.1  # rounding in 16 or 8 bits stays far below it
MAX_FLOAT32_ERROR = 1e-3
# What transformers' code raises when it is called in a way that it was not written for.
MISUSE = (ValueError, RuntimeError, TypeError, AttributeError, IndexError, KeyError, AssertionError)


def trial_tokens(model_config: ModelConfig) -> Tensor:
    """Returns [1, tokens]. They come from the middle of the vocabulary, since its ends hold the special ones."""
    quarter = model_config.vocab_size // 4
    shape = (1, min(_LENGTH, model_config.max_positions))
    return torch.randint(quarter, model_config.vocab_size - quarter, shape, generator=torch.Generator().manual_seed(0))


def trial_batch(tokens: Tensor, start: int, end: int) -> Batch:
    """Returns the batch that computes these positions of a sequence, and samples all of them."""
    indices = torch.arange(tokens.shape[1] + 1, dtype=torch.int32, device=tokens.device)
    computed = indices[: end - start]
    return Batch(
        token_rows=torch.zeros_like(computed),
        positions=computed + start,
        query_starts=indices[[0, end - start]],
        sample_indices=computed,
        token_ids=tokens.int(),
        block_tables=indices[None],
    )


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Compares rows of logits or hidden states, against how much the rows differ. NaN counts as infinite."""
    expected = expected.float()
    error = (actual.float() - expected).norm() / (expected - expected.mean(0)).norm().clamp(min=1e-30)
    return float(error.nan_to_num(math.inf))
