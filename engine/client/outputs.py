"""Routes text from the orchestrator's thread to whoever asked for it."""

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from continuo.configs.errors import EngineError
from continuo.managers.messages import Stats, TextBatch, TextPiece
from continuo.managers.metrics import Metrics


class OutputQueue:
    """One call's pieces. The orchestrator's thread fills it and one reader empties it."""

    def __init__(self) -> None:
        self.wake: Callable[[], object] = lambda: None
        self.pieces: deque[TextPiece] = deque()
        self.worth_waking_for = 1  # pieces, unless one is a sequence's last
        self._woken = False
        self._most_unread = sys.maxsize
        self._set_paused: Callable[[bool], object] = lambda paused: None
        self._is_paused = False
        self._pausing = threading.Lock()

    def bound(self, most_unread: int, set_paused: Callable[[bool], object]) -> None:
        """Pauses the work while the reader is that many pieces behind."""
        self._most_unread, self._set_paused = most_unread, set_paused

    def put(self, piece: TextPiece) -> None:
        self.pieces.append(piece)

    def notify(self) -> None:
        if len(self.pieces) > self._most_unread:
            self._pause_if_full()
        if not self._woken:  # a reader that lags is woken once, not once a step
            self._woken = True
            self.wake()

    def take(self) -> list[TextPiece]:
        self._woken = False
        pieces = [self.pieces.popleft() for _ in range(len(self.pieces))]
        if self._is_paused:
            self._pause_if_full()
        return pieces

    def _pause_if_full(self) -> None:
        with self._pausing:
            if self._is_paused != (is_full := len(self.pieces) > self._most_unread):
                self._is_paused = is_full
                self._set_paused(is_full)


class OutputDemux:
    def __init__(self) -> None:
        self.routes: dict[int, OutputQueue] = {}  # by sequence id
        self.failure: str | None = None
        self.stats = Stats()
        self.metrics = Metrics()
        self.open_in_detokenizer = 0
        self._futures: set[Future[Any]] = set()

    def new_future(self) -> Future[Any]:
        """One that fails if the engine does, so that nobody waits on it for ever."""
        future = Future[Any]()
        self._futures.add(future)
        future.add_done_callback(self._futures.discard)
        if self.failure:
            self.fail(self.failure)
        return future

    def deliver(self, batch: TextBatch) -> None:
        if batch.stats:
            self.stats, self.open_in_detokenizer = batch.stats, batch.open_sequences
        self.metrics.observe(batch, time.monotonic())
        touched = set()
        for piece in batch.pieces:
            if mailbox := self.routes.get(piece.sequence_id):
                if piece.ending:
                    self.routes.pop(piece.sequence_id, None)
                mailbox.put(piece)
                if piece.ending or len(mailbox.pieces) >= mailbox.worth_waking_for:
                    touched.add(mailbox)
        for mailbox in touched:
            mailbox.notify()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for future in self._futures.copy():
            with contextlib.suppress(InvalidStateError):
                future.set_exception(EngineError(self.failure))
        while self.routes:
            routes, self.routes = self.routes, {}
            for mailbox in routes.copy().values():
                mailbox.notify()
