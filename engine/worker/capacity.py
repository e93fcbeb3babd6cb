"""Sizes the KV pool and the context length."""

import logging
from dataclasses import dataclass

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.settings import Settings

logger = logging.getLogger(__name__)

_GIB = 1 << 30
_USUAL_POOL_BYTES = 4 * _GIB


@dataclass(frozen=True)
class Capacity:
    num_blocks: int
    max_model_len: int


def plan_capacity(settings: Settings, max_positions: int, block_bytes: int, free_bytes: int) -> Capacity:
    length = settings.max_model_len or max_positions
    if length > max_positions:
        raise ValueError(f"--max-model-len is {length}, but the model was built for at most {max_positions} tokens")
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
    else:
        # The prefix cache fills whatever it is given, and the host's memory is shared with other programs.
        usual = min(_USUAL_POOL_BYTES // block_bytes, settings.max_num_seqs * blocks_for(max_positions))
        num_blocks = max(1, min(max(usual, blocks_for(length)), free_bytes // 2 // block_bytes))
    if num_blocks * block_bytes > free_bytes:
        raise ValueError(
            f"a KV pool of {num_blocks * BLOCK_SIZE} tokens needs {num_blocks * block_bytes / _GIB:.2f} GiB, but only "
            f"{free_bytes / _GIB:.2f} GiB is free after loading the model; lower --kv-cache-tokens"
        )
    pool_tokens = num_blocks * BLOCK_SIZE
    if length > pool_tokens:
        if settings.max_model_len:
            raise ValueError(
                f"--max-model-len is {length}, but the KV pool holds only {pool_tokens} tokens; "
                "lower it or raise --kv-cache-tokens"
            )
        logger.warning("max_model_len is %d, not the model's %d, to fit the KV pool", pool_tokens, length)
    return Capacity(num_blocks, min(length, pool_tokens))
