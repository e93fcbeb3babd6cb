"""The paged KV cache, as the scheduler sees it: which blocks each sequence holds, and which can be reused.

A block is free, or held by sequences and transfers. A full, computed block is also cached under its hash, and stays
so after its last holder lets go, until its space is needed. An imported block is a cache hit like any other.

No method raises for lack of blocks: it returns a value that says so, unless it requires the caller to check first.
"""

from typing import NamedTuple

import numpy as np

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.managers.scheduler.block_pool import BlockPool
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import BlockTableEntry, Ints


class PrefixMatch(NamedTuple):
    """The cached blocks that a sequence begins with. It is valid until the cache next allocates."""

    blocks: list[int]
    num_tokens: int
    is_complete: bool  # no further block could have matched


class ImportAllocation(NamedTuple):
    blocks: list[int]  # one for each hash
    num_cached: int  # the first so many hold their values already


class KVCacheManager:
    """Owns the block pool. Nothing else changes a sequence's `blocks` or `num_cached_blocks`."""

    def __init__(self, num_blocks: int, prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self._prefix_caching = prefix_caching
        self._pool = BlockPool(num_blocks)

    @property
    def num_free_blocks(self) -> int:
        """The blocks that nothing holds, cached or not."""
        return self._pool.num_free

    # A sequence's life: match, allocate, append and cache as it runs, then free.

    def match_prefix(self, sequence: Sequence) -> PrefixMatch:
        """Returns the longest cached prefix of the tokens that the sequence may skip. It changes nothing."""
        num_reusable = sequence.num_skippable_tokens // BLOCK_SIZE if self._prefix_caching else 0
        blocks = self._pool.find_prefix(sequence.block_hashes(num_reusable)[:num_reusable])
        return PrefixMatch(blocks, len(blocks) * BLOCK_SIZE, len(blocks) == num_reusable)

    def allocate(self, sequence: Sequence, match: PrefixMatch, num_tokens: int) -> bool:
        """Gives a sequence that holds no blocks the matched ones, and enough new ones for `num_tokens` in all.

        It may evict cached blocks. If too few are free, it changes nothing and returns False.
        """
        blocks = self._pool.allocate(match.blocks, blocks_for(num_tokens) - len(match.blocks))
        if not blocks:
            return False
        sequence.blocks = blocks
        sequence.num_cached_blocks = len(match.blocks)
        return True

    def append_block(self, sequences: list[Sequence]) -> None:
        """Gives each sequence one more block, and may evict cached ones. It raises `KeyError` if too few are free."""
        for sequence in sequences:
            sequence.blocks.append(self._pool.allocate_one())

    def append_draft_blocks(self, sequence: Sequence, num_tokens: int, keep_free: int) -> list[BlockTableEntry]:
        """Grows a running sequence towards `num_tokens`, for as long as more than `keep_free` blocks are free.

        It may evict cached blocks. Returns the entries that the runner must add to its block tables.
        """
        assert sequence.row is not None
        blocks = sequence.blocks
        entries = []
        while len(blocks) * BLOCK_SIZE < num_tokens and self._pool.num_free > keep_free:
            blocks.append(self._pool.allocate_one())
            entries.append((sequence.row, len(blocks) - 1, blocks[-1]))
        return entries

    def cache_blocks(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Commits the sequence's full, computed blocks to the prefix cache, where others can match them."""
        first = sequence.num_cached_blocks
        end = num_computed_tokens // BLOCK_SIZE
        if self._prefix_caching and end > first:
            self._pool.cache_blocks(sequence.blocks[first:end], sequence.block_hashes(end)[first:end])
            sequence.num_cached_blocks = end

    def free(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Caches what the sequence has computed, and then takes all its blocks back."""
        self.cache_blocks(sequence, num_computed_tokens)
        self._pool.release(sequence.blocks)
        sequence.blocks = []

    def block_table_entries(self, admitted: list[Sequence], grown: list[Sequence]) -> Ints:
        """Returns a step's `new_blocks`: all of each admitted sequence's, and the last of each grown one's.

        A grown sequence that has since been preempted is left out. It changes nothing.
        """
        flat: list[int | None] = []
        for sequence in admitted:
            for index, block in enumerate(sequence.blocks):
                flat += (sequence.row, index, block)
        for sequence in grown:
            if sequence.row is not None:
                flat += (sequence.row, len(sequence.blocks) - 1, sequence.blocks[-1])
        return np.array(flat, np.int64).reshape(-1, 3)

    def reset_prefix_cache(self) -> None:
        """Forgets every hash, so that nothing computed so far can be matched. Held blocks stay held."""
        self._pool.reset_prefix_cache()

    # A transfer's life: pin or allocate, cache what was imported, then unpin.

    def pin_cached(self, hashes: list[bytes]) -> list[int]:
        """Holds the cached blocks that `hashes` begins with, for an export, and returns them. It evicts nothing."""
        return self._pool.allocate(self._pool.find_prefix(hashes), 0) or []

    def allocate_for_import(self, hashes: list[bytes], keep_free: int) -> ImportAllocation | None:
        """Holds a block for each hash: the cached ones that they begin with, and new ones for the rest.

        It may evict cached blocks. If fewer than `keep_free` would be left free, it changes nothing and returns None.
        """
        cached = self._pool.find_prefix(hashes)
        blocks = self._pool.allocate(cached, len(hashes) - len(cached), keep_free)
        return None if blocks is None else ImportAllocation(blocks, len(cached))

    def cache_imported(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Commits the blocks of `allocate_for_import` to the prefix cache, once they are filled. They stay held."""
        self._pool.cache_blocks(blocks, hashes)

    def unpin(self, blocks: list[int]) -> None:
        """Takes back the blocks of `pin_cached` or `allocate_for_import`. Those that are cached stay so."""
        self._pool.release(blocks)
