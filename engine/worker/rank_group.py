"""The ranks of one worker. Each runs the same scheduler on the same messages, so they make the same steps."""

from typing import Any, Protocol

from continuo.engine.models.parallel import NO_TP, TensorParallel


class RankGroup(Protocol):
    rank: int
    size: int

    @property
    def tensor_parallel(self) -> TensorParallel: ...

    def all_gather_object(self, value: Any) -> list[Any]:
        """Returns every rank's value, as msgpack decodes it. Ranks agree this way on whatever depends on a clock."""


class SingleRank:
    """The `RankGroup` of a worker that has one process."""

    rank = 0
    size = 1
    tensor_parallel = NO_TP

    def all_gather_object(self, value: Any) -> list[Any]:
        return [value]


SINGLE_RANK = SingleRank()
