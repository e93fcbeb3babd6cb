"""Chooses among the workers of a stage: the one with a request's longest prefix, unless that one is overloaded.

What each has cached is estimated here, from what it has been sent, so no worker is asked.
"""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Mapping

from cachetools import LRUCache

_MOST_EXTRA_LOAD = 8  # sequences, beyond a quarter more than the least loaded worker has
_BLOCKS_FOR_A_SEQUENCE = 2  # a hit of so many blocks is worth one sequence more


class _Cached:
    def __init__(self) -> None:
        self.hashes: OrderedDict[bytes, None] = OrderedDict()  # the next to be evicted is first
        self.num_added = 0

    def match(self, hashes: list[bytes]) -> int:
        return sum(1 for _ in itertools.takewhile(self.hashes.__contains__, hashes))


class Placement:
    def __init__(self, most_running: int, most_sessions: int) -> None:
        self._most_running = most_running
        self._cached: defaultdict[str, _Cached] = defaultdict(_Cached)
        self._homes: LRUCache[tuple[str, str], str] = LRUCache(2 * most_sessions)  # by stage and session

    def choose(self, stage: str, loads: Mapping[str, int], hashes: list[bytes], session: str = "") -> str:
        """`loads` has each candidate's count of sequences."""
        if (home := self._homes.get((stage, session), "")) in loads:
            return home
        matches = {name: self.match(name, hashes) for name in loads}
        # Among equals, new prefixes are dealt out evenly, so that each cache gets its share.
        idlest = min(loads, key=lambda name: (loads[name], -matches[name], self._cached[name].num_added))
        least = loads[idlest]

        def is_worth_it(name: str) -> bool:
            gain, is_full = matches[name] - matches[idlest], loads[name] >= self._most_running > least
            return not is_full and loads[name] - least <= min(
                gain // _BLOCKS_FOR_A_SEQUENCE, _MOST_EXTRA_LOAD + least // 4
            )

        chosen = max(filter(is_worth_it, [idlest, *loads]), key=lambda name: (matches[name], -loads[name]))
        if session:
            self._homes[stage, session] = chosen
        return chosen

    def match(self, name: str, hashes: list[bytes]) -> int:
        return self._cached[name].match(hashes)

    def note(self, name: str, hashes: list[bytes], capacity: int) -> None:
        cached = self._cached[name]
        cached.num_added += 1 + len(hashes) - cached.match(hashes)
        for digest in reversed(hashes):  # as in the pool, an end is evicted before its beginning
            cached.hashes[digest] = None
            cached.hashes.move_to_end(digest)
        while len(cached.hashes) > capacity:
            cached.hashes.popitem(last=False)

    def forget(self, name: str) -> None:
        self._cached.pop(name, None)
