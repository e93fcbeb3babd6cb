"""The KV pool's bookkeeping: each block's reference count, the cached blocks' hashes, and the order of eviction."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable


def root_hash(extra_key: str) -> bytes:
    """Returns the start of a sequence's chain of hashes. Sequences with different keys never share a block."""
    return hashlib.blake2s(b"root" + extra_key.encode()).digest()


def block_hash(parent: bytes, token_ids: bytes) -> bytes:
    """Returns the hash of a block's tokens and all before them. It is cryptographic: a collision would leak KV."""
    return hashlib.blake2s(b"next" + parent + token_ids).digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._ref_counts = [0] * num_blocks
        # A stack, so that memory which was touched before is used before fresh pages are.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def next_victim(self) -> int | None:
        """The cached block that `allocate_one` would evict, if it would evict one."""
        return None if self._empty else next(iter(self._evictable), None)

    def find(self, digest: bytes) -> int | None:
        return self._block_by_hash.get(digest)

    def can_allocate(self, cached: list[int], num_new: int) -> bool:
        return len(self._evictable.keys() & cached) + num_new <= self.num_free

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the cached blocks with these hashes, up to the first that is missing."""
        found = []
        for digest in hashes:
            block = self._block_by_hash.get(digest)
            if block is None:
                break
            found.append(block)
        return found

    def allocate(self, cached: list[int], num_new: int = 0) -> list[int]:
        """Holds the `cached` blocks and `num_new` others. There must be that many free."""
        for block in cached:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1
        return cached + [self.allocate_one() for _ in range(num_new)]

    def allocate_one(self) -> int:
        """Holds an empty block, or else evicts a cached one for it. There must be one free."""
        block = self._empty.pop() if self._empty else self._evict()
        self._ref_counts[block] = 1
        return block

    def cache_blocks(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Makes computed blocks findable by their hashes, except where an equal block already is."""
        for block, digest in zip(blocks, hashes, strict=False):
            if self._block_by_hash.setdefault(digest, block) == block:
                self._hash_by_block[block] = digest

    def release(self, blocks: list[int]) -> None:
        """Drops one reference to each of a sequence's blocks."""
        for block in reversed(blocks):  # a sequence's end is evicted before its beginning, which it needs
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                if block in self._hash_by_block:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def evict_first(self, block: int) -> None:
        """Makes a cached block the next to be evicted, unless it is held."""
        if block in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def reset_prefix_cache(self) -> None:
        """Forgets every hash, which empties the cached blocks that nothing holds."""
        self._empty += self._evictable
        self._evictable.clear()
        self._block_by_hash.clear()
        self._hash_by_block.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
