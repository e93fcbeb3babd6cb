"""Sizes the KV pool, the context length and the batch."""

import logging
from dataclasses import dataclass, replace

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import ModelConfig
from continuo.configs.settings import EngineSettings

logger = logging.getLogger(__name__)

_SCORED_AT_ONCE = 128  # prompt tokens, at least


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_model_len: int
    max_tokens: int  # in a step
    num_rows: int

    @property
    def max_samples(self) -> int:
        """The rows of logits in a step."""
        return max(self.num_rows, min(_SCORED_AT_ONCE, self.max_tokens))

    def widened(self, num_entries: int) -> "Capacity":
        """A step has at most as many entries as the runner has rows, and each draft is an entry."""
        return replace(self, num_rows=max(self.num_rows, min(num_entries, self.max_tokens)))


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that the KV pool may have, in bytes."""

    most: int  # if the user asks for it
    most_by_default: int
    usual: int  # the default, if a full-length sequence needs no more
    account: str  # where the memory went, and the flags that would help


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def wanted_capacity(settings: EngineSettings, shape: ModelConfig, default_max_tokens: int) -> Capacity:
    """What the settings ask for, before memory has had its say. It has one block, which is enough to profile with."""
    max_positions = shape.max_positions
    length = settings.max_model_len or min(
        (shape.pooling and shape.pooling.trained_length) or max_positions, max_positions
    )
    if length > (most := max(max_positions, shape.scaled_positions)):
        raise ValueError(f"--max-model-len is {length}, but the model was built for at most {most} tokens")
    max_tokens = min(settings.max_num_batched_tokens or default_max_tokens, settings.max_num_seqs * length)
    max_tokens = max(max_tokens, length * shape.needs_whole_prompts)
    return Capacity(1, length, max_tokens, min(settings.max_num_seqs, max_tokens))


def fit_capacity(settings: EngineSettings, wanted: Capacity, block_bytes: int, room: MemoryBudget) -> Capacity:
    length = wanted.max_model_len
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
    else:
        usual = min(room.usual // block_bytes, settings.max_num_seqs * blocks_for(length))
        num_blocks = max(1, min(max(usual, blocks_for(length)), room.most_by_default // block_bytes))
    pool_tokens = num_blocks * BLOCK_SIZE
    if num_blocks * block_bytes > room.most:
        raise ValueError(
            f"a KV pool of {pool_tokens} tokens (--kv-cache-tokens) needs {gib(num_blocks * block_bytes)}, but only "
            f"{gib(max(room.most, 0))} is free for it. {room.account}"
        )
    if length > pool_tokens:
        if settings.max_model_len:
            advice = "Lower it or raise --kv-cache-tokens." + ("" if settings.kv_cache_tokens else f" {room.account}")
            raise ValueError(f"--max-model-len is {length}, but the KV pool holds only {pool_tokens} tokens. {advice}")
        logger.warning("max_model_len is %d, not the model's %d, to fit the KV pool", pool_tokens, length)
    max_tokens = min(wanted.max_tokens, pool_tokens)
    return Capacity(num_blocks, min(length, pool_tokens), max_tokens, min(wanted.num_rows, max_tokens, num_blocks))
