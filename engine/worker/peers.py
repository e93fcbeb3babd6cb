"""The ranks of one worker. Each runs the same scheduler on the same messages, so they make the same steps."""

from typing import Any, Protocol

from continuo.engine.models.sharding import WHOLE, Shards


class Peers(Protocol):
    rank: int
    size: int

    @property
    def shards(self) -> Shards: ...

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, as msgpack gives it back. Whatever depends on one rank's clock goes this way."""


class Alone:
    rank, size, shards = 0, 1, WHOLE

    def exchange(self, value: Any) -> list[Any]:
        return [value]


ALONE = Alone()
