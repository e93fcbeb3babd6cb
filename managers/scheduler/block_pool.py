"""The KV pool's bookkeeping: who holds each block, and which full blocks can be found again."""

import hashlib
from collections import OrderedDict
from collections.abc import Iterable


def root_hash(extra_key: str) -> bytes:
    """Starts a sequence's chain of hashes. Sequences with different keys never share a block."""
    return hashlib.blake2s(b"root" + extra_key.encode()).digest()


def block_hash(parent: bytes, token_ids: bytes) -> bytes:
    """Stands for a block's tokens and all before them. It is cryptographic: a collision would leak KV."""
    return hashlib.blake2s(b"next" + parent + token_ids).digest()


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self._holders = [0] * num_blocks
        # A stack, so that memory which was touched before is used before fresh pages are.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def num_in_use(self) -> int:
        return len(self._holders) - self.num_free

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        found = []
        for digest in hashes:
            if (block := self._block_by_hash.get(digest)) is None:
                break
            found.append(block)
        return found

    def take(self, shared: list[int], num_new: int, spare: int = 0) -> list[int] | None:
        """Holds the `shared` blocks and `num_new` others, or changes nothing if `spare` would not be left free."""
        if num_new + spare + sum(block in self._evictable for block in shared) > self.num_free:
            return None
        for block in shared:
            self._evictable.pop(block, None)
            self._holders[block] += 1
        return shared + [self.take_one() for _ in range(num_new)]

    def take_one(self) -> int:
        """There must be one free."""
        block = self._empty.pop() if self._empty else self._evict()
        self._holders[block] = 1
        return block

    def publish(self, blocks: list[int], hashes: list[bytes]) -> None:
        """Offers computed blocks for reuse, unless equal ones already are on offer."""
        for block, digest in zip(blocks, hashes, strict=False):
            if self._block_by_hash.setdefault(digest, block) == block:
                self._hash_by_block[block] = digest

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # a sequence's end is evicted before its beginning, which it needs
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._hash_by_block:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def forget(self) -> None:
        """Nothing that has been published can be found again."""
        self._empty += self._evictable
        for table in (self._evictable, self._block_by_hash, self._hash_by_block):
            table.clear()

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_by_hash[self._hash_by_block.pop(block)]
        return block
