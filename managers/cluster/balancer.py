"""Chooses among a stage's replicas: the one with a request's longest prefix, unless that one is overloaded.

What each replica has cached is estimated here, from what it has been sent, so no worker is asked.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Mapping

from cachetools import LRUCache

_MAX_EXTRA_LOAD = 8  # sequences, beyond a quarter more than the least loaded replica has
_BLOCKS_PER_SEQUENCE = 2  # a hit of so many blocks is worth one sequence more


class _CacheEstimate:
    def __init__(self) -> None:
        self.hashes: OrderedDict[bytes, None] = OrderedDict()  # the next to be evicted is first
        self.num_added = 0

    def match(self, hashes: list[bytes]) -> int:
        return sum(1 for _ in itertools.takewhile(self.hashes.__contains__, hashes))


class PrefixAwareBalancer:
    """Weighs a replica's cached prefix against its load. A session stays on the replica that it began on."""

    def __init__(self, max_num_seqs: int, max_sessions: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._caches: defaultdict[str, _CacheEstimate] = defaultdict(_CacheEstimate)
        self._session_replicas: LRUCache[tuple[str, str], str] = LRUCache(2 * max_sessions)  # by stage and session

    def choose(self, stage: str, loads: Mapping[str, int], hashes: list[bytes], session: str = "") -> str:
        """Returns a replica's name. `loads` has each candidate's count of sequences."""
        if session and (usual := self._session_replicas.get((stage, session), "")) in loads:
            return usual
        chosen = next(iter(loads)) if len(loads) == 1 else self._best(loads, hashes)
        if session:
            self._session_replicas[stage, session] = chosen
        return chosen

    def match(self, name: str, hashes: list[bytes]) -> int:
        """Returns how many of the leading blocks a replica probably has."""
        return self._caches[name].match(hashes)

    def record(self, name: str, hashes: list[bytes], capacity: int) -> None:
        """Records that a replica, which has room for `capacity` blocks, was sent these."""
        cache = self._caches[name]
        cache.num_added += 1 + len(hashes) - cache.match(hashes)
        for digest in reversed(hashes):  # as in the pool, an end is evicted before its beginning
            cache.hashes[digest] = None
            cache.hashes.move_to_end(digest)
        while len(cache.hashes) > capacity:
            cache.hashes.popitem(last=False)

    def forget(self, name: str) -> None:
        """Records that a replica's cache is empty."""
        self._caches.pop(name, None)

    def _best(self, loads: Mapping[str, int], hashes: list[bytes]) -> str:
        matches = {name: self.match(name, hashes) for name in loads}
        # Among equals, new prefixes are dealt out evenly, so that each cache gets its share.
        idlest = min(loads, key=lambda name: (loads[name], -matches[name], self._caches[name].num_added))
        least_load = loads[idlest]

        def is_worth_its_load(name: str) -> bool:
            if loads[name] >= self._max_num_seqs > least_load:  # its batch is full, and another's is not
                return False
            gain = (matches[name] - matches[idlest]) // _BLOCKS_PER_SEQUENCE
            return loads[name] - least_load <= min(gain, _MAX_EXTRA_LOAD + least_load // 4)

        return max(filter(is_worth_its_load, [idlest, *loads]), key=lambda name: (matches[name], -loads[name]))
