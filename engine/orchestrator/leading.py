"""Rank 0 takes the messages and decides when to step. It passes both on, and the other ranks do the same."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

import msgspec

from continuo.engine.orchestrator.ranks import DistributedRankGroup
from continuo.managers.control_messages import CommandResult, Work
from continuo.managers.messages import TokenBatch


class Host(Protocol):
    def handle(self, message: Any) -> CommandResult | None: ...

    def step(self) -> TokenBatch | None: ...


AnyHost = TypeVar("AnyHost", bound=Host)


class _Step(msgspec.Struct, tag=True):
    pass


class _Stop(msgspec.Struct, tag=True):
    pass


_CUES = Work | _Step | _Stop | None


class RankBroadcaster(Generic[AnyHost]):
    def __init__(self, host: AnyHost, ranks: DistributedRankGroup | None) -> None:
        self.host, self._ranks = host, ranks

    def handle(self, message: Work) -> CommandResult | None:
        self._cue(message)
        return self.host.handle(message)

    def step(self) -> TokenBatch | None:
        self._cue(_Step())
        return self.host.step()

    def idle(self) -> None:
        """Call it a few times a second, so that the others never time out, and one that has gone is noticed."""
        self._cue(None)

    def stop(self) -> None:
        self._cue(_Stop())

    def _cue(self, cue: msgspec.Struct | None) -> None:
        if self._ranks:
            self._ranks.all_gather_object(cue, _CUES)


def follow(host: Host, ranks: DistributedRankGroup, note_turn: Callable[[], object] = lambda: None) -> None:
    while not isinstance(cue := ranks.all_gather_object(None, _CUES)[0], _Stop):
        note_turn()
        if isinstance(cue, _Step):
            host.step()
        elif cue is not None:
            host.handle(cue)
