"""Sizes the KV pool, the context length and the batch."""

import logging
from dataclasses import dataclass, replace

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import ModelConfig

logger = logging.getLogger(__name__)

_MIN_SCORED_TOKENS = 128  # a step has logits for at least this many prompt tokens


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_model_len: int
    max_tokens: int  # in a step
    num_rows: int  # the most sequences that run at once

    @property
    def max_samples(self) -> int:
        """The most rows of logits in a step."""
        return max(self.num_rows, min(_MIN_SCORED_TOKENS, self.max_tokens))

    def widened(self, num_entries: int) -> "Capacity":
        """Returns a runner's capacity for steps of this many entries. Each needs a row, and each draft is an entry."""
        return replace(self, num_rows=max(self.num_rows, min(num_entries, self.max_tokens)))


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that the KV pool may have, in bytes."""

    most: int  # if the user asks for it
    most_by_default: int
    usual: int  # the default, if a full-length sequence needs no more
    explanation: str  # where the memory went, and the flags that would help


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def wanted_capacity(settings: EngineSettings, config: ModelConfig, default_max_tokens: int) -> Capacity:
    """Returns what the settings ask for, whatever the memory. It has one block, which is enough for profiling."""
    default_length = config.max_positions
    if config.pooling and config.pooling.trained_length:
        default_length = min(config.pooling.trained_length, default_length)
    length = settings.max_model_len or default_length
    longest = max(config.max_positions, config.scaled_positions)
    if length > longest:
        raise BadInputError(f"--max-model-len is {length}, but the model was built for at most {longest} tokens")
    max_tokens = min(settings.max_num_batched_tokens or default_max_tokens, settings.max_num_seqs * length)
    if config.needs_whole_prompts:
        max_tokens = max(max_tokens, length)
    return Capacity(1, length, max_tokens, min(settings.max_num_seqs, max_tokens))


def fit_capacity(settings: EngineSettings, wanted: Capacity, block_bytes: int, budget: MemoryBudget) -> Capacity:
    """Returns as much of `wanted` as fits the budget. A size that the user gave and that does not fit is an error."""
    length = wanted.max_model_len
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
    else:
        usual = min(budget.usual // block_bytes, settings.max_num_seqs * blocks_for(length))
        desired = max(usual, blocks_for(length))
        num_blocks = max(1, min(desired, budget.most_by_default // block_bytes))
    pool_tokens = num_blocks * BLOCK_SIZE
    if num_blocks * block_bytes > budget.most:
        raise BadInputError(
            f"a KV pool of {pool_tokens} tokens (--kv-cache-tokens) needs {gib(num_blocks * block_bytes)}, but only "
            f"{gib(max(budget.most, 0))} is free for it. {budget.explanation}"
        )
    if length > pool_tokens:
        if settings.max_model_len:
            advice = "Lower it or raise --kv-cache-tokens."
            if not settings.kv_cache_tokens:
                advice += f" {budget.explanation}"
            raise BadInputError(
                f"--max-model-len is {length}, but the KV pool holds only {pool_tokens} tokens. {advice}"
            )
        logger.warning("max_model_len is %d, not the model's %d, to fit the KV pool", pool_tokens, length)
    max_tokens = min(wanted.max_tokens, pool_tokens)
    return Capacity(num_blocks, min(length, pool_tokens), max_tokens, min(wanted.num_rows, max_tokens, num_blocks))
