"""The cache group of state layers, such as Gated DeltaNet and Mamba-2. Its blocks are slots, each of one whole state.

A running sequence has one live slot, which every step updates in place. A step can also copy the state to another
slot after any token. That serves two ends:

- A draft's state goes to a slot of its own, which becomes the live one if the draft is accepted.
- A snapshot at the end of a block is cached under that block's hash. A prefix can be skipped only up to a snapshot.

Snapshots are large, so they are taken where a later request is likely to resume: at the prompt's last full block, where
it branches from an earlier one, and every `SNAPSHOT_INTERVAL` tokens. Those in the middle of a long prompt or reply are
minor: they are evicted first, and evict no other kind. A snapshot that finds no slot is left out.
"""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from continuo.configs.limits import BLOCK_SIZE
from continuo.managers.scheduler.block_pool import BlockPool
from continuo.managers.scheduler.cache_group import Running, Start
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import BlockTableEntry, Bools, Step

SNAPSHOT_INTERVAL = 256
# A chat's next turn may differ from this prompt in its last tokens, where the template opened the reply.
_PROMPT_TAIL = 2 * SNAPSHOT_INTERVAL
_READ, _WRITE, _SNAPSHOT = range(3)  # the columns of `Step.state_slots`, as `Batch` in kernels/ops.py has them
_NO_SLOT = -1
_SLOTS_PER_DRAFT_SLOT = 4


@dataclass(slots=True)
class _Slots:
    """What one sequence holds, and where it wants snapshots."""

    live: int
    resumed_from: list[int]  # the snapshot of a hit, held until a step has read it
    admitted_length: int
    landmarks: set[int]  # lengths that get a snapshot beside the regular ones
    prompt_snapshots: list[bytes] = field(default_factory=list)  # the hashes of those that are not minor
    reply_snapshot: bytes | None = None  # the latest

    def is_minor(self, length: int) -> bool:
        return length <= self.admitted_length - _PROMPT_TAIL and length not in self.landmarks


class StateGroup:
    """A `CacheGroup`."""

    def __init__(self, num_slots: int, prefix_caching: bool, max_rows: int) -> None:
        self.pool = BlockPool(num_slots)
        self._prefix_caching = prefix_caching
        self._held: dict[Sequence, _Slots] = {}
        self._minor: set[int] = set()  # the slots that were last cached as minor snapshots
        self._num_reserved = 0  # for the drafts of the step that is being put together
        # The arrays are indexed by row.
        self._sources = np.zeros(max_rows, np.int32)  # the slot that its next step reads
        self._live = np.zeros(max_rows, np.int32)
        self._admitted_lengths = np.zeros(max_rows, np.int64)

    def blocks_to_resume(self, hit: int) -> slice:
        return slice(max(hit - 1, 0), hit)

    def longest_hit(self, hashes: list[bytes], limit: int) -> int:
        return next((hit for hit in range(limit, 0, -1) if self.pool.find(hashes[hit - 1]) is not None), 0)

    def num_blocks_to_admit(self, start: Start) -> int:
        return 1

    def admit(self, sequence: Sequence, cached: list[int], start: Start) -> None:
        resumed_from = self.pool.allocate(cached)
        length = len(sequence.token_ids)
        # The same prompt again must compute its last token. One that goes on from it need not.
        last_blocks = {(length - 1) // BLOCK_SIZE, length // BLOCK_SIZE}
        landmarks = {blocks * BLOCK_SIZE for blocks in (start.shared, *last_blocks)}
        slots = _Slots(self._allocate(), resumed_from, length, landmarks)
        if cached:
            self._minor.discard(cached[0])  # it has proved useful
            slots.prompt_snapshots.append(sequence.block_hashes(start.hit)[start.hit - 1])
        self._held[sequence] = slots

    def num_blocks_to_grow(self, sequence: Sequence, length: int) -> int:
        return 0

    def grow(self, sequence: Sequence, length: int) -> None:
        """Does nothing, since a state has one size."""

    def reserve_drafts(self, sequence: Sequence, count: int, keep_free: int) -> int:
        # `commit` frees as many slots as drafts take, but the snapshots that they evicted are lost.
        available = min(self.pool.num_free, self.pool.num_blocks // _SLOTS_PER_DRAFT_SLOT)
        count = min(count, available - self._num_reserved)
        self._num_reserved += count
        return count

    def take_table_entries(self, sequence: Sequence) -> list[BlockTableEntry]:
        return []

    def assign(self, step: Step, running: Running) -> Step:
        for admission in step.admissions:
            slots = self._held[running[admission.row]]
            self._sources[admission.row] = slots.resumed_from[0] if slots.resumed_from else _NO_SLOT
            self._live[admission.row] = slots.live
            self._admitted_lengths[admission.row] = slots.admitted_length
        token_ends = step.counts.cumsum()
        table = np.full((token_ends[-1], 3), _NO_SLOT, np.int32)
        table[token_ends - step.counts, _READ] = self._sources[step.rows]
        table[token_ends - 1, _WRITE] = self._live[step.rows]
        self._sources[step.rows] = self._live[step.rows]
        self._num_reserved = 0
        if step.drafts is not None:
            for token in (token_ends[step.drafts >= 0] - 1).tolist():
                table[token, _WRITE] = self._allocate()
        if self._prefix_caching:
            self._assign_snapshots(step, running, table)
        return dataclasses.replace(step, state_slots=table)

    def commit(self, step: Step, valid: Bools, running: Running) -> None:
        table = step.state_slots
        assert table is not None
        token_ends = step.counts.cumsum()
        for row in step.rows[valid & (step.starts < self._admitted_lengths[step.rows])].tolist():
            self.pool.release(self._held[running[row]].resumed_from)
            self._held[running[row]].resumed_from = []
        for token in np.flatnonzero(table[:, _SNAPSHOT] >= 0).tolist():
            entry = int(token_ends.searchsorted(token, "right"))
            length = int(step.starts[entry] + step.counts[entry] - token_ends[entry]) + token + 1
            sequence = running[int(step.rows[entry])] if valid[entry] else None
            self._keep_snapshot(sequence, length, int(table[token, _SNAPSHOT]))
        if step.drafts is not None:
            for entry in np.flatnonzero(step.drafts >= 0).tolist():
                slot = int(table[token_ends[entry] - 1, _WRITE])
                if valid[entry]:
                    slot = self._replace_live(running[int(step.rows[entry])], slot)
                self.pool.release([slot])

    def free(self, sequence: Sequence, num_computed_tokens: int) -> None:
        slots = self._held.pop(sequence)
        self.pool.release([slots.live, *slots.resumed_from])
        # The next turn comes after the reply, so the prompt's snapshots count as used now.
        for digest in slots.prompt_snapshots:
            self.pool.release(self.pool.allocate(self.pool.find_prefix([digest])))

    def _allocate(self) -> int:
        slot = self.pool.allocate_one()
        self._minor.discard(slot)
        return slot

    def _assign_snapshots(self, step: Step, running: Running, table: NDArray[np.int32]) -> None:
        ends = step.starts + step.counts
        first_tokens = step.counts.cumsum() - step.counts
        is_in_prompt = step.starts < self._admitted_lengths[step.rows]
        wanted = []
        for entry in np.flatnonzero(is_in_prompt | (ends % SNAPSHOT_INTERVAL == 0)).tolist():
            sequence = running[int(step.rows[entry])]
            slots = self._held[sequence]
            start = int(step.starts[entry])
            end = int(ends[entry])
            regular = range(start - start % SNAPSHOT_INTERVAL, end + 1, SNAPSHOT_INTERVAL)
            for length in slots.landmarks.union(regular):
                if start < length <= end and not self._has_snapshot(sequence, length):
                    wanted.append((slots.is_minor(length), int(first_tokens[entry]) + length - start - 1))
        for is_minor, token in sorted(wanted):
            victim = self.pool.next_victim
            if self.pool.num_free and (not is_minor or victim is None or victim in self._minor):
                table[token, _SNAPSHOT] = self._allocate()

    def _has_snapshot(self, sequence: Sequence, length: int) -> bool:
        digest = _hash_at(sequence, length)
        return digest is not None and self.pool.find(digest) is not None

    def _keep_snapshot(self, sequence: Sequence | None, length: int, slot: int) -> None:
        """Caches a snapshot, unless what was computed no longer counts, and lets go of its slot."""
        digest = _hash_at(sequence, length) if sequence else None
        if digest:
            self.pool.cache_blocks([slot], [digest])
        self.pool.release([slot])
        if not sequence or not digest:
            return
        slots = self._held[sequence]
        if slots.is_minor(length):
            self._demote(digest)
        elif length <= slots.admitted_length:
            slots.prompt_snapshots.append(digest)
        else:
            if slots.reply_snapshot:
                self._demote(slots.reply_snapshot)
            slots.reply_snapshot = digest

    def _demote(self, digest: bytes) -> None:
        slot = self.pool.find(digest)
        if slot is not None:
            self._minor.add(slot)
            self.pool.evict_first(slot)

    def _replace_live(self, sequence: Sequence, slot: int) -> int:
        """Makes an accepted draft's slot the sequence's live one, and returns the old one."""
        slots = self._held[sequence]
        old = slots.live
        slots.live = slot
        self._live[sequence.row] = slot
        self._sources[sequence.row] = slot
        return old


def _hash_at(sequence: Sequence, length: int) -> bytes | None:
    """Returns the hash of the sequence's first `length` tokens, or None if they are not all known."""
    num_blocks = length // BLOCK_SIZE
    return sequence.block_hashes(num_blocks)[num_blocks - 1] if length <= len(sequence.token_ids) else None
