"""One worker's processes: its ranks, and the detokenizer that its tokens go to.

A child that dies or hangs is replaced, on new links, so nothing that it sent can arrive late. The ranks are replaced
together, and get a new detokenizer too. They outlive a detokenizer, and keep their weights and their prefix cache.
"""

import functools
import itertools
import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from continuo.configs.derived import Stage
from continuo.engine.orchestrator.children import FAILED_LOAD_WEIGHT, Child, Fault, Patience, restart_delay
from continuo.engine.orchestrator.folders import restore_folder
from continuo.engine.orchestrator.launching import Launcher, LocalProcess
from continuo.engine.orchestrator.sockets import SocketFactory
from continuo.managers.control_messages import (
    CommandResult,
    Connect,
    LinkLost,
    LoadModel,
    LoadTokenizer,
    Rendezvous,
    SetWorkerState,
    TransferDone,
    WorkerCommand,
    WorkerState,
)
from continuo.managers.messages import Stats

logger = logging.getLogger(__name__)


@dataclass
class Site:
    """What all crews share."""

    folder: Path
    links: SocketFactory
    launcher: Launcher
    serials: Iterator[int] = field(default_factory=itertools.count)
    changes: int = 0  # to the set of children


class Crew:
    def __init__(self, name: str, stage: Stage, num_ranks: int, site: Site) -> None:
        self.name, self.stage, self._site = name, stage, site
        self._assignments = site.launcher.reserve(name, num_ranks)
        self.ranks: list[Child] = []
        self.detokenizer: Child | None = None
        self.is_ready = self.is_draining = False
        self.state: WorkerState | None = None  # the last that the present ranks were given
        self.verdict: tuple[WorkerCommand, CommandResult] | None = None  # the latest
        self.stats, self.open_sequences = Stats(), 0
        self.totals: defaultdict[str, float] = defaultdict(float)  # for the metrics
        self.failures = 0  # since it last did any work
        self.ready_at = self.failed_at = self.respawn_at = 0.0
        self._orders: deque[WorkerCommand] = deque()  # that have no verdict yet
        self._late_fault: tuple[Child, Fault] | None = None

    @property
    def children(self) -> list[Child]:
        return [*self.ranks, *filter(None, [self.detokenizer])]

    @property
    def is_whole(self) -> bool:
        return len(self.children) == len(self._assignments) + (self.stage != "encode")

    @property
    def num_blocks(self) -> int:
        """One that began asleep tells it only in its figures."""
        ready = self.ranks[0].ready if self.ranks else None
        return max(ready.num_blocks if ready else 0, self.stats.num_blocks)

    @property
    def docks(self) -> list[str]:
        return [rank.ready.dock for rank in self.ranks if rank.ready]

    def spawn(self) -> None:
        """Starts whichever children are missing."""
        site = self._site
        restore_folder(site.folder)
        for rank in range(len(self.ranks), len(self._assignments)):
            name, serial = f"{self.name} rank {rank}" if rank else self.name, next(site.serials)
            start = functools.partial(site.launcher.start, self.name, rank, serial)
            self.ranks = [*self.ranks, Child(name, "worker", serial, site.links, site.launcher.network, start)]
        if not self.is_whole:
            name, serial = f"{self.name} detokenizer".removeprefix("worker "), next(site.serials)
            here = functools.partial(LocalProcess, "detokenizer", serial, folder=site.folder)
            self.detokenizer = Child(name, "detokenizer", serial, site.links, site.launcher.network, here)
        site.changes += 1

    def set_up(self, model: LoadModel, tokenizer: LoadTokenizer) -> None:
        """After each `spawn`."""
        for rank, child in enumerate(self.ranks if self.state is None else ()):
            child.send(msgspec.structs.replace(model, stage=self.stage, assignment=self._assignments[rank], rank=rank))
        self.state = self.state or model.state
        if self.detokenizer:
            self.detokenizer.send(tokenizer)

    def send(self, message: msgspec.Struct) -> None:
        if self.ranks:
            self.ranks[0].send(message)

    def take_news(self) -> list[TransferDone]:
        """Acts on what its children have said, and returns the part that is about handovers."""
        moved = []
        for message in self.ranks[0].news if self.ranks else ():
            if isinstance(message, TransferDone):
                moved.append(message)
            elif isinstance(message, CommandResult):
                self.verdict = self._orders.popleft(), message
            elif isinstance(message, Rendezvous):
                for rank in self.ranks[1:]:
                    rank.send(message)
            elif isinstance(message, LinkLost):
                self._note_cut(message)
        if self.ranks:
            self.ranks[0].news = []
        if not self.is_ready and self.is_whole and all(child.ready for child in self.children):
            self._begin()
        return moved

    def follow(self, order: WorkerCommand | None, state: WorkerState) -> None:
        """Passes on the steward's order. One that was loading while others were changed catches up."""
        order = order or (SetWorkerState(state) if self.state is not state else None)
        if self.is_ready and order and not any(order is own for own in (*self._orders, *(self.verdict or ())[:1])):
            self._orders.append(order)
            self.send(order)
            self.state = order.state if isinstance(order, SetWorkerState) else self.state

    def fault(self, patience: Patience) -> tuple[Child, Fault] | None:
        faults = [(own, own.fault(patience, bool(self._orders) and own.role == "worker")) for own in self.children]
        found = [*((child, fault) for child, fault in faults if fault), *filter(None, [self._late_fault])]
        return min(found, key=lambda pair: pair[1].is_secondary, default=None)

    def fail(self, cause: str) -> None:
        """The next check replaces its ranks."""
        self._late_fault = self.ranks[0], Fault(cause, cause, may_be_caused_by_request=False)

    def retire(self, with_ranks: bool) -> None:
        retired = self.children if with_ranks else self.children[len(self.ranks) :]
        self.detokenizer, self.is_ready, self._late_fault = None, False, None
        if with_ranks:
            self.ranks, self.state, self.verdict = [], None, None
            self._orders.clear()
        self._site.changes += 1
        for child in retired:
            child.stop(self._site.folder)

    def back_off(self, is_failed_load: bool) -> None:
        now = time.monotonic()
        if self.ready_at:
            self.ready_at, self.failed_at = 0.0, now
        self.respawn_at = now + restart_delay(self.failures)
        self.failures += FAILED_LOAD_WEIGHT if is_failed_load else 1

    def dismiss(self) -> None:
        self.retire(with_ranks=True)
        self._site.launcher.release(self.name)

    def _begin(self) -> None:
        self.is_ready, self.ready_at = True, time.monotonic()
        if self.detokenizer and self.detokenizer.hello:
            self.send(Connect(self.detokenizer.hello.inbox))
        if self.failed_at:
            logger.warning("%s recovered in %.1f s", self.name, self.ready_at - self.failed_at)

    def _note_cut(self, severed: LinkLost) -> None:
        if (child := self.detokenizer) and child.hello and child.hello.inbox == severed.address:
            cause = f"the link to the {child.name} process broke"
            self._late_fault = child, Fault(cause, cause, may_be_caused_by_request=False)
