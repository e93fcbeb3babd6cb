"""The interface of a cache group: the layers that need the same part of a sequence, and their pool of blocks."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from continuo.managers.scheduler.block_pool import BlockPool
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import BlockTableEntry, Bools, Step

Running = Mapping[int, Sequence]  # by row


class Start(NamedTuple):
    """Where a sequence that is being admitted begins, and how far it needs room. All are counts of blocks."""

    hit: int  # it skips so many, which every group has cached
    shared: int  # others have computed so many of its blocks, though some group may have lost them
    known: int  # its known tokens fill so many, with one more token
    reach: int  # its first steps can get this far


class CacheGroup(Protocol):
    """No method fails for lack of blocks: the caller checks first."""

    pool: BlockPool

    def blocks_to_resume(self, hit: int) -> slice:
        """Returns which of a sequence's blocks must be cached here, for it to skip the first `hit`."""

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        """Returns the most blocks, up to `limit`, that a sequence with these hashes can skip."""

    def num_blocks_to_admit(self, start: Start) -> int:
        """Returns how many new blocks `admit` takes."""

    def admit(self, sequence: Sequence, cached: list[int], start: Start) -> None:
        """Holds the `cached` blocks of `blocks_to_resume` for a sequence, and gives it new ones."""

    def num_blocks_to_grow(self, sequence: Sequence, length: int) -> int:
        """Returns how many new blocks `grow` takes."""

    def grow(self, sequence: Sequence, length: int) -> None:
        """Makes room for the sequence's first `length` blocks of tokens to be computed."""

    def reserve_drafts(self, sequence: Sequence, count: int, keep_free: int) -> int:
        """Makes room for up to `count` drafts in the next step, and returns how many fit."""

    def take_table_entries(self, sequence: Sequence) -> list[BlockTableEntry]:
        """Returns what the runner's block tables still lack for a running sequence."""

    def assign(self, step: Step, running: Running) -> Step:
        """Returns a step, whose entries are final, with anything more that the runner needs of this group."""

    def commit(self, step: Step, valid: Bools, running: Running) -> None:
        """Caches what the `valid` entries have computed, and frees what their sequences no longer need."""

    def free(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Caches what a sequence has computed, and takes all its blocks back."""
