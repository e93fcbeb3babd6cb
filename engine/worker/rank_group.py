"""The ranks of one worker. Each runs the same scheduler on the same messages, so they make the same steps."""

from typing import Any, Protocol

from continuo.engine.models.parallel import NO_TP, TensorParallel


class RankGroup(Protocol):
    rank: int
    size: int

    @property
    def shards(self) -> TensorParallel: ...

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, as msgpack gives it back. Whatever depends on one rank's clock goes this way."""


class SingleRank:
    rank, size, shards = 0, 1, NO_TP

    def exchange(self, value: Any) -> list[Any]:
        return [value]


SINGLE_RANK = SingleRank()
