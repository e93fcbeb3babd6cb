"""Makes every rank's ledger take the same commands at the same step, though their callers run at different speeds.

Each turn, the ranks tell one another of their new calls, by a digest. A call goes ahead once every rank has made it,
with rank 0's seeds. An abort on any rank is an abort on all.
"""

import hashlib
import itertools
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator.base import CallRejected, Change, Command
from continuo.engine.orchestrator.ranks import DistributedRankGroup
from continuo.engine.orchestrator.steward import Steward
from continuo.managers.messages import Abort, Submit


class _News(msgspec.Struct, array_like=True):
    calls: list[tuple[bytes, list[int]]] = []  # each digest, with its seeds
    aborts: list[int] = []  # by the numbers that all ranks share
    is_closing: bool = False


class _Pending(NamedTuple):
    command: Submit | Change | CallRejected
    since: float


class Lockstep:
    def __init__(self, ranks: DistributedRankGroup, steward: Steward, patience_s: float) -> None:
        self._ranks, self._steward, self._patience_s = ranks, steward, patience_s
        self._own: defaultdict[bytes, deque[_Pending]] = defaultdict(deque)
        self._made = [Counter[bytes]() for _ in range(ranks.size)]  # each rank's calls that have not gone ahead
        self._leaders: list[tuple[bytes, list[int]]] = []  # rank 0's, in order
        self._numbers = itertools.count()
        self._ids: dict[int, int] = {}  # this rank's sequence ids, by number
        self._early_aborts: set[int] = set()
        self._stuck_since: float | None = None

    @property
    def is_ahead(self) -> bool:
        """Whether another rank has yet to make a call of this one's, and has nothing of its own to wait for."""
        return bool(self._own) and not all(self._made)

    def turn(self, commands: list[Command | None]) -> int | None:
        """Returns the rank that has closed its engine, if one has."""
        everyones: list[_News] = self._ranks.exchange(self._news(commands), _News)
        self._leaders += everyones[0].calls
        for made, news in zip(self._made, everyones, strict=True):
            made.update(digest for digest, _ in news.calls)
        if aborted := [self._ids[number] for news in everyones for number in news.aborts if number in self._ids]:
            self._steward.apply(Abort(aborted))
        if any(news.calls for news in everyones):
            self._leaders = [call for call in self._leaders if not self._go_ahead(*call)]
        self._check_not_stuck()
        return next((rank for rank, news in enumerate(everyones) if news.is_closing), None)

    def _news(self, commands: list[Command | None]) -> _News:
        news, entries = _News(is_closing=None in commands), self._steward.ledger.entries
        for command in commands:
            if isinstance(command, Abort):
                self._early_aborts.update(command.sequence_ids)
            elif isinstance(command, Submit | Change | CallRejected):
                seeds = [own.sampling.seed for own in command.requests] if isinstance(command, Submit) else []
                news.calls.append((digest := _digest(command), seeds))
                self._own[digest].append(_Pending(command, time.monotonic()))
        if self._early_aborts:
            news.aborts = [number for number, own in self._ids.items() if own in self._early_aborts and own in entries]
            self._early_aborts &= {own for calls in self._own.values() for call in calls for own in _ids(call.command)}
        if len(self._ids) > 2 * len(entries):
            self._ids = {number: own for number, own in self._ids.items() if own in entries}
        return news

    def _go_ahead(self, digest: bytes, seeds: list[int]) -> bool:
        if not all(digest in made for made in self._made):
            return False
        for made in self._made:
            made[digest] -= 1
            if not made[digest]:
                del made[digest]
        command = self._own[digest].popleft().command
        if not self._own[digest]:
            del self._own[digest]
        if isinstance(command, Submit):
            seeded = zip(command.requests, seeds, strict=True)
            command = Submit([replace(own, sampling=replace(own.sampling, seed=seed)) for own, seed in seeded])
        self._ids |= {next(self._numbers): own for own in _ids(command)}
        self._stuck_since = None
        if (
            isinstance(command, Change)
            and command.staged
            and len(set(self._ranks.exchange(command.staged.checksum))) > 1
        ):
            command.staged.discard()
            command.done.set_exception(ValueError("the ranks were given different weights; nothing was changed"))
        else:
            self._steward.apply(command)
        return True

    def _check_not_stuck(self) -> None:
        """A rank may be slow to make a call, for as long as it likes. But each has made one that another has not."""
        self._stuck_since = (self._stuck_since or time.monotonic()) if all(self._made) else None
        if self._stuck_since and self._patience_s and time.monotonic() - self._stuck_since > self._patience_s:
            command = min((calls[0] for calls in self._own.values()), key=lambda call: call.since).command
            own = f"was refused ({command.cause})" if isinstance(command, CallRejected) else "is not the others'"
            raise EngineError(f"the ranks have made different calls: rank {self._ranks.rank}'s {own}")


def _ids(command: Command) -> list[int]:
    requests = command.requests if isinstance(command, Submit) else []
    return [choice.sequence_id for request in requests for choice in request.choices]


def _digest(command: Submit | Change | CallRejected) -> bytes:
    content: object = "refused"
    if isinstance(command, Submit):
        content = [
            (replace(own, choices=[], sampling=replace(own.sampling, seed=0)), len(own.choices))
            for own in command.requests
        ]
    elif isinstance(command, Change):
        content = [bool(command.staged), *command[2:]]
    return hashlib.blake2s(msgspec.msgpack.encode(content), digest_size=16).digest()
