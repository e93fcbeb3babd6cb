"""Carries out changes to the worker, one at a time: updates, sleep, waking and flushes.

An update is checked while the old weights serve. Then new requests are held, those already accepted drain or are
aborted, the update is committed, and the worker loads it. So a sequence runs on one version from start to end. If the
worker cannot reach its new state, it goes back to the old one before any request runs.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import InvalidStateError

from msgspec.structs import replace

from continuo.configs.errors import EngineError
from continuo.configs.model_files import ModelFiles
from continuo.engine.orchestrator.base import Change, Command, Pause
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.weights.staging import Staged
from continuo.managers.control_messages import (
    CommandResult,
    SetWorkerState,
    ValidateWeights,
    WorkerCommand,
    WorkerState,
)
from continuo.managers.messages import ASLEEP, Abort, Submit

_LOSSES_TO_GIVE_UP = 2  # workers lost to one order; the first may be chance


class Steward:
    def __init__(self, ledger: Ledger, state: WorkerState, files_in_use: Callable[[], list[ModelFiles]] = list) -> None:
        self.ledger, self.state, self._files_in_use = ledger, state, files_in_use
        self.is_falling_asleep = False
        self.order: WorkerCommand | None = None  # until it has its verdict
        self._changes: deque[Change] = deque()
        self._steps: Iterator[None] | None = None
        self._latest: Staged | None = None
        self._verdict, self._losses_left, self._updates = CommandResult(), 0.0, 0

    @property
    def is_busy(self) -> bool:
        return bool(self._changes)

    def apply(self, command: Command) -> None:
        if isinstance(command, Change):
            self._changes.append(command)
        elif isinstance(command, Submit | Abort | Pause):
            self.ledger.apply(command)

    def answer(self, verdict: CommandResult) -> None:
        self.order, self._verdict = None, verdict

    def lose_worker(self, cause: str) -> None:
        self._losses_left -= 1
        if self.order and self._losses_left <= 0:
            self.answer(CommandResult(cause))

    def prune_if_idle(self) -> None:
        """A change in progress may have to go back to the old files."""
        if not self.is_busy:
            self._prune()

    def advance(self) -> None:
        while self._changes:
            self._steps = self._steps or self._settle(self._changes[0])
            if next(self._steps, True) is None:
                return
            self._changes.popleft()
            self._steps = None
        for entry in list(self.ledger.held.values()):  # they came as the engine fell asleep
            self.ledger.end(entry, ASLEEP)

    def _settle(self, change: Change) -> Iterator[None]:
        verdict = yield from self._carry_out(change)
        self.is_falling_asleep = False
        if self.state.is_awake:
            self.ledger.release()
        with contextlib.suppress(InvalidStateError):  # the engine has been closed meanwhile
            if not verdict.error:
                return change.done.set_result(self.ledger.weight_version)
            if change.staged:
                change.staged.discard()
            kind = ValueError if verdict.is_bad_input else EngineError
            change.done.set_exception(kind(f"{verdict.error}; nothing was changed"))

    def _carry_out(self, change: Change) -> Generator[None, None, CommandResult]:
        before, staged, files = self.state, change.staged, self.state.files
        if staged and (check := (yield from self._ask(ValidateWeights(staged.over(files), len(staged.buckets))))).error:
            return check
        if staged or False in (change.has_weights, change.has_cache):
            self.is_falling_asleep = not staged
            yield from self._drain(change.aborts)
        parts = {"has_weights": change.has_weights, "has_cache": change.has_cache}
        self.state = replace(
            before,
            files=staged.commit(files, check) if staged else files,
            flushes=before.flushes + change.flushes,
            **{name: value for name, value in parts.items() if value is not None},
        )
        if (verdict := (yield from self._ask(SetWorkerState(self.state)))).error:
            self.state = before
            if error := (yield from self._ask(SetWorkerState(before), most_losses=float("inf"))).error:
                raise EngineError(f"{verdict.error}, and the old weights could not be loaded again: {error}")
        elif staged:
            self._updates += 1
            self.ledger.weight_version = self._updates if change.version is None else change.version
            self._latest = staged
            self._prune()
        return verdict

    def _prune(self) -> None:
        if self._latest:
            self._latest.prune_around([self.state.files, *self._files_in_use()])

    def _drain(self, aborts: bool) -> Iterator[None]:
        ledger = self.ledger
        ledger.hold()
        if aborts:
            ledger.apply(Abort([sequence_id for sequence_id in ledger.entries if sequence_id not in ledger.held]))
        while len(ledger.entries) > len(ledger.held):
            yield

    def _ask(
        self, order: WorkerCommand, most_losses: float = _LOSSES_TO_GIVE_UP
    ) -> Generator[None, None, CommandResult]:
        self.order, self._losses_left = order, most_losses
        while self.order:
            yield
        return self._verdict
