"""Routes text from the orchestrator's thread to whoever asked for it."""

from collections import deque
from collections.abc import Callable

from continuo.managers.messages import Stats, TextBatch, TextPiece


class Mailbox:
    """One call's pieces. The orchestrator's thread fills it and one reader empties it, with no lock."""

    def __init__(self) -> None:
        self.wake: Callable[[], object] = lambda: None
        self.pieces: deque[TextPiece] = deque()
        self._woken = False

    def notify(self) -> None:
        if not self._woken:  # a reader that lags is woken once, not once a step
            self._woken = True
            self.wake()

    def take(self) -> list[TextPiece]:
        self._woken = False
        return [self.pieces.popleft() for _ in range(len(self.pieces))]


class Router:
    def __init__(self) -> None:
        self.routes: dict[int, tuple[int, Mailbox]] = {}  # by sequence id, with the epoch that counts
        self.failure: str | None = None
        self.stats = Stats()
        self.open_in_detokenizer = 0

    def deliver(self, batch: TextBatch) -> None:
        self.stats, self.open_in_detokenizer = batch.stats or self.stats, batch.open_sequences
        touched = set()
        for piece in batch.pieces:
            epoch, mailbox = self.routes.get(piece.sequence_id, (None, None))
            if mailbox and piece.epoch == epoch:
                if piece.ending:
                    self.routes.pop(piece.sequence_id, None)
                mailbox.pieces.append(piece)
                touched.add(mailbox)
        for mailbox in touched:
            mailbox.notify()

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        while self.routes:
            routes, self.routes = self.routes, {}
            for _, mailbox in routes.copy().values():
                mailbox.notify()
