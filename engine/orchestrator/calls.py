"""How a controller's results reach the callers. It knows a waiting caller only by the id of the call."""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

from continuo.configs.errors import EngineError
from continuo.managers.cluster.events import FileAction, Resolve
from continuo.managers.messages import TextBatch


class PendingCalls:
    """The futures of the callers who wait. Every method is safe from any thread."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._futures: dict[int, Future[Any]] = {}
        self._failure: str | None = None

    def open(self) -> tuple[int, Future[Any]]:
        """Returns a new call's id and its future."""
        call_id = next(self._ids)
        future = self._futures[call_id] = Future[Any]()
        if self._failure is not None:
            self.fail_all(self._failure)
        return call_id, future

    def resolve(self, action: Resolve) -> None:
        if not (future := self._futures.pop(action.call_id, None)):
            return
        with contextlib.suppress(InvalidStateError):  # its caller has cancelled it
            if isinstance(action.result, Exception):
                future.set_exception(action.result)
            else:
                future.set_result(action.result)

    def fail_all(self, reason: str) -> None:
        """Fails every open call, and every later one, with an `EngineError`."""
        self._failure = self._failure or reason
        for call_id in self._futures.copy():
            self.resolve(Resolve(call_id, EngineError(self._failure)))


class Listener(NamedTuple):
    """Where an engine's orchestrator hands its results."""

    deliver: Callable[[TextBatch], object]  # called on the orchestrator's thread
    fail: Callable[[str], object]  # likewise, with the reason why nothing more will be delivered
    change_files: Callable[[FileAction], object]  # called in order, on a thread that may take its time
