"""The running sequences. Each has a fixed row, so their counts can be handled as arrays."""

import bisect
import itertools
from array import array
from collections import deque
from operator import attrgetter

import numpy as np

from continuo.managers.scheduler.sequence import Sequence, SortKey
from continuo.managers.scheduler.step import Ints, Step

_RANK = attrgetter("rank")


class RunningBatch:
    def __init__(self, capacity: int) -> None:
        self.ranked: list[Sequence] = []
        self._order = array("q")  # the rows of `ranked`
        self.sequence: dict[int, Sequence] = {}
        self.computed = np.zeros(capacity, np.int64)  # tokens whose keys and values are in the cache
        self.known = np.zeros(capacity, np.int64)
        self.seated_length = np.zeros(capacity, np.int64)  # what was known on admission
        self.release_length = np.zeros(capacity, np.int64)
        self.num_blocks = np.zeros(capacity, np.int64)
        self.tenancy = np.zeros(capacity, np.int64)  # unique to each admission; 0 for a free row
        self._ids = np.zeros(capacity, np.int64)
        self._token_ids = np.empty(capacity, object)
        self._tenancies = itertools.count(1)
        self._free = list(reversed(range(capacity)))

    @property
    def is_full(self) -> bool:
        return not self._free

    @property
    def order(self) -> Ints:
        return np.array(self._order, np.int64)

    def count_ahead_of(self, rank: SortKey) -> int:
        return bisect.bisect_left(self.ranked, rank, key=_RANK)

    def seat(self, sequence: Sequence, computed: int) -> int:
        row = sequence.row = self._free.pop()
        place = self.count_ahead_of(sequence.rank)
        self.ranked.insert(place, sequence)
        self._order.insert(place, row)
        self.sequence[row] = sequence
        self._ids[row], self._token_ids[row] = sequence.id, sequence.token_ids
        self.computed[row] = computed
        self.known[row] = self.seated_length[row] = len(sequence.token_ids)
        self.release_length[row] = sequence.release_length
        self.num_blocks[row] = len(sequence.blocks)
        self.tenancy[row] = sequence.tenancy = next(self._tenancies)
        return row

    def vacate(self, row: int) -> None:
        sequence = self.sequence.pop(row)
        place = self.count_ahead_of(sequence.rank)
        del self.ranked[place], self._order[place]
        sequence.row = self._token_ids[row] = None
        self.tenancy[row] = 0
        self._free.append(row)

    def append(self, rows: Ints, token_ids: list[int]) -> list[int]:
        """Adds a token to each row's sequence, with no loop in Python. Returns the sequences' ids."""
        deque(map(array.append, self._token_ids[rows].tolist(), token_ids), maxlen=0)
        ids: list[int] = self._ids[rows].tolist()
        return ids

    def projected(self, in_flight: Step | None) -> tuple[Ints, Ints]:
        """Each row's next position and its backlog of tokens, as they will be once `in_flight` is committed.

        They are derived afresh from that step, so there is no count of tokens in flight to go wrong.
        """
        computed, known = self.computed.copy(), self.known.copy()
        if in_flight is not None:
            live = self.tenancy[in_flight.rows] == in_flight.tenancies
            computed[in_flight.rows] += in_flight.counts * live
            known[in_flight.rows] += in_flight.samples & live
        return computed, np.minimum(known, self.release_length - 1) - computed  # a last token is never computed
