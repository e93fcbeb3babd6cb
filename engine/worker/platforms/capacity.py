"""Sizes the KV pool, the context length and the batch."""

import bisect
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.layers import CacheGroupSpec
from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import ModelConfig
from continuo.kernels.ops import SCRATCH_BLOCKS

logger = logging.getLogger(__name__)

_MIN_SCORED_TOKENS = 128  # a step has logits for at least this many prompt tokens
_LEAST_WINDOW_SHARE = 0.25  # of the full group's tokens that a window's pool holds by default
_MIN_STATE_SLOTS = 4
_USUAL_STATE_SLOTS = 128
_SPARE_STATE_SLOTS = 64  # for snapshots, beside those for each row
_STATE = CacheGroupSpec("state")


@dataclass(frozen=True)
class Capacity:
    num_blocks: int  # of the full group
    max_model_len: int
    max_tokens: int  # in a step
    num_rows: int  # the most sequences that run at once
    other_groups: Mapping[CacheGroupSpec, int] = field(default_factory=dict)  # the blocks of each, in order
    whole_image_tokens: int = 0  # a step must hold so many of one prompt, beside a token of each row

    @property
    def blocks_by_group(self) -> list[int]:
        return [self.num_blocks, *self.other_groups.values()]

    @property
    def max_samples(self) -> int:
        """The most rows of logits in a step."""
        wanted = max(_MIN_SCORED_TOKENS, self.num_rows + self.whole_image_tokens)
        return max(self.num_rows, min(wanted, self.max_tokens))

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

    def less(self, size: int) -> "MemoryBudget":
        return MemoryBudget(self.most - size, self.most_by_default - size, self.usual, self.explanation)


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def wanted_capacity(settings: EngineSettings, config: ModelConfig, default_max_tokens: int) -> Capacity:
    """Returns what the settings ask for, whatever the memory. A group has one block, enough for profiling."""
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
    num_rows = min(settings.max_num_seqs, max_tokens)
    max_tokens = max(max_tokens, num_rows + config.whole_image_tokens)
    other_groups = dict.fromkeys(config.cache_groups[1:], 1)
    return Capacity(1, length, max_tokens, num_rows, other_groups, config.whole_image_tokens)


class _PoolSizes:
    """Works out every cache group's pool from the size of the full group's."""

    def __init__(
        self, settings: EngineSettings, wanted: Capacity, block_bytes: list[int], budget: MemoryBudget
    ) -> None:
        self._wanted = wanted
        self._is_given = bool(settings.kv_cache_tokens)
        self._block_bytes = block_bytes
        self.num_slots = 0
        if _STATE in wanted.other_groups:
            self.num_slots = self._state_slots(settings, budget)

    @property
    def state_bytes(self) -> int:
        return self.num_slots * self._block_bytes[-1]

    def _state_slots(self, settings: EngineSettings, budget: MemoryBudget) -> int:
        """States take half of the usual memory, or more if they are large or a larger KV pool is asked for."""
        slot_bytes = self._block_bytes[-1]
        given_bytes = self.total_bytes(blocks_for(settings.kv_cache_tokens)) if settings.kv_cache_tokens else 0
        desired = max(budget.usual // 2, _USUAL_STATE_SLOTS * slot_bytes, given_bytes)
        room = min(desired, budget.most_by_default // 2, budget.most_by_default - given_bytes)
        useful = 4 * self._wanted.num_rows + _SPARE_STATE_SLOTS
        return max(min(useful, room // slot_bytes), _MIN_STATE_SLOTS)

    def other_groups(self, num_blocks: int) -> dict[CacheGroupSpec, int]:
        return {
            group: self.num_slots if group == _STATE else self._window_blocks(group.window, num_blocks)
            for group in self._wanted.other_groups
        }

    def total_bytes(self, num_blocks: int) -> int:
        counts = [num_blocks, *self.other_groups(num_blocks).values()]
        return sum(count * size for count, size in zip(counts, self._block_bytes, strict=True))

    def most_blocks(self, memory: int, limit: int) -> int:
        """Returns the largest size of the full group, up to `limit`, with which all groups fit the memory."""
        return bisect.bisect_right(range(1, limit + 1), memory, key=self.total_bytes)

    def _window_blocks(self, window: int, num_blocks: int) -> int:
        wanted = self._wanted
        for_each_row = blocks_for(window) + 2
        for_steps = 2 * blocks_for(wanted.max_tokens)  # one that is in flight, and the next
        useful = 2 * wanted.num_rows * for_each_row + for_steps  # as much again as the rows hold, for cached prefixes
        # A given number of tokens must fit whatever the sequences' lengths are.
        share = 1 if self._is_given else max(_LEAST_WINDOW_SHARE, window / wanted.max_model_len)
        size = max(min(int(share * num_blocks), useful), for_each_row + for_steps)
        return max(min(size, num_blocks), SCRATCH_BLOCKS)


def fit_capacity(settings: EngineSettings, wanted: Capacity, block_bytes: list[int], budget: MemoryBudget) -> Capacity:
    """Returns as much of `wanted` as fits the budget. A size that the user gave and that does not fit is an error.

    `block_bytes` has the size of a block in each cache group.
    """
    length = wanted.max_model_len
    sizes = _PoolSizes(settings, wanted, block_bytes, budget)
    if settings.kv_cache_tokens:
        num_blocks = blocks_for(settings.kv_cache_tokens)
    else:
        usual = max(budget.usual, budget.usual // 2 + sizes.state_bytes)
        desired = max(sizes.most_blocks(usual, settings.max_num_seqs * blocks_for(length)), blocks_for(length))
        num_blocks = max(1, sizes.most_blocks(budget.most_by_default, desired))
    pool_tokens = num_blocks * BLOCK_SIZE
    if sizes.total_bytes(num_blocks) > budget.most:
        raise BadInputError(
            f"a KV pool of {pool_tokens} tokens (--kv-cache-tokens) needs {gib(sizes.total_bytes(num_blocks))}, "
            f"but only {gib(max(budget.most, 0))} is free for it. {budget.explanation}"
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
    num_rows = min(wanted.num_rows, max_tokens, num_blocks)
    if sizes.num_slots:
        num_rows = min(num_rows, sizes.num_slots // 2)  # the rest are left for snapshots and drafts
    other_groups = sizes.other_groups(num_blocks)
    return Capacity(num_blocks, min(length, pool_tokens), max_tokens, num_rows, other_groups, wanted.whole_image_tokens)
