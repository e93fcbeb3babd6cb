"""The running sequences. Each has a fixed row, so their counts can be handled as arrays."""

import bisect
import itertools
from operator import attrgetter

import numpy as np

from continuo.managers.scheduler.sequence import Rank, Sequence
from continuo.managers.scheduler.step import Ints, Step

_RANK = attrgetter("rank")


class Rows:
    def __init__(self, capacity: int) -> None:
        self.ranked: list[Sequence] = []
        self.sequence: dict[int, Sequence] = {}
        self.computed = np.zeros(capacity, np.int64)  # tokens whose keys and values are in the cache
        self.known = np.zeros(capacity, np.int64)
        self.max_length = np.zeros(capacity, np.int64)
        self.num_blocks = np.zeros(capacity, np.int64)
        self.tenancy = np.zeros(capacity, np.int64)  # unique to each admission; 0 for a free row
        self._tenancies = itertools.count(1)
        self._free = list(reversed(range(capacity)))
        self._order: Ints | None = None

    @property
    def is_full(self) -> bool:
        return not self._free

    @property
    def order(self) -> Ints:
        """The rows of `ranked`."""
        if self._order is None:
            self._order = np.array([sequence.row for sequence in self.ranked], np.int64)
        return self._order

    def count_ahead_of(self, rank: Rank) -> int:
        return bisect.bisect_left(self.ranked, rank, key=_RANK)

    def seat(self, sequence: Sequence, computed: int) -> int:
        row = sequence.row = self._free.pop()
        self.ranked.insert(self.count_ahead_of(sequence.rank), sequence)
        self.sequence[row] = sequence
        self.computed[row] = computed
        self.known[row] = len(sequence.token_ids)
        self.max_length[row] = sequence.max_length
        self.num_blocks[row] = len(sequence.blocks)
        self.tenancy[row] = next(self._tenancies)
        self._order = None
        return row

    def vacate(self, row: int) -> None:
        sequence = self.sequence.pop(row)
        del self.ranked[self.count_ahead_of(sequence.rank)]
        sequence.row = None
        self.tenancy[row] = 0
        self._free.append(row)
        self._order = None

    def projected(self, in_flight: Step | None) -> tuple[Ints, Ints]:
        """Each row's next position and its backlog of tokens, as they will be once `in_flight` is committed.

        They are derived afresh from that step, so there is no count of tokens in flight to go wrong.
        """
        computed, known = self.computed.copy(), self.known.copy()
        if in_flight is not None:
            live = self.tenancy[in_flight.rows] == in_flight.tenancies
            computed[in_flight.rows] += in_flight.counts * live
            known[in_flight.rows] += in_flight.samples & live
        return computed, np.where(known < self.max_length, known - computed, 0)
