"""Every live sequence's request and delivered output, from which any worker can take it up again.

A sequence is *placed* while a worker has it, and otherwise waits here. It loses its place when a child fails,
or when it is recalled: the worker is told to abort it, and that ending goes no further than this ledger. Each
placing has a new epoch, and pieces from an earlier one are dropped. While the worker is being changed, new
sequences are *held*.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from continuo.engine.orchestrator.base import Pause
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import (
    Abort,
    Choice,
    Ending,
    Request,
    Submit,
    TextBatch,
    TextPiece,
    TokenBatch,
    WeightVersion,
)
from continuo.managers.vocabulary import Vocabulary


@dataclass(slots=True, eq=False)
class Entry:
    request: Request
    id: int
    index: int
    arrival: int
    token_ids: list[int] = field(default_factory=list)
    chars: int = 0
    epoch: int = 0
    is_paused: bool = False
    is_recalled: bool = False
    is_aborted: bool = False

    def choice(self) -> Choice:
        return Choice(self.id, self.index, tuple(self.token_ids), self.chars, self.epoch)


class Ledger:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.entries: dict[int, Entry] = {}
        self.placed: dict[int, Entry] = {}
        self.waiting: dict[int, Entry] = {}  # neither placed nor paused
        self.held: dict[int, Entry] = {}
        self.weight_version: WeightVersion = 0
        self._is_holding = False
        self._arrivals = itertools.count()
        self._detokenizer = DetokenizerManager(vocabulary)
        self._aborts: list[int] = []
        self._endings: list[TextPiece] = []

    def add(self, request: Request, may_be_held: bool = True) -> None:
        queue = self.held if self._is_holding and may_be_held else self.waiting
        for choice in request.choices:
            entry = Entry(request, choice.sequence_id, choice.index, next(self._arrivals))
            self.entries[entry.id] = queue[entry.id] = entry

    def hold(self) -> None:
        """Earlier sequences now run to their ends, even those whose clients have stopped reading."""
        self._is_holding = True
        for entry in self.entries.values():
            self._pause(entry, False)

    def release(self) -> None:
        self.waiting |= self.held
        self._is_holding, self.held = False, {}

    def apply(self, command: Submit | Abort | Pause) -> None:
        if isinstance(command, Submit):
            for request in command.requests:
                self.add(request)
            return
        for entry in filter(None, map(self.entries.get, command.sequence_ids)):
            if isinstance(command, Pause):
                self._pause(entry, command.paused and not self._is_holding)
            elif entry.id in self.placed:
                entry.is_aborted = True
                self._aborts.append(entry.id)
            else:
                self.end(entry, Ending("abort"))

    def record(self, batch: TextBatch) -> TextBatch:
        """Notes what the detokenizer sent, and returns the part that is the caller's."""
        self._aborts += batch.overrun
        kept = []
        for piece in batch.pieces:
            entry = self.placed.get(piece.sequence_id)
            if entry is None or entry.epoch != piece.epoch:
                continue
            if not piece.ending:
                assert piece.token_id is not None
                entry.token_ids.append(piece.token_id)
                entry.chars += len(piece.text)
            elif entry.is_recalled and not entry.is_aborted and piece.ending == Ending("abort"):
                self._unplace(entry)
                continue
            else:
                del self.placed[entry.id], self.entries[entry.id]
                piece.weight_version = self.weight_version
            if entry.epoch:
                piece.num_cached_tokens = 0  # it would count the sequence's own earlier work
            kept.append(piece)
        batch.pieces = kept
        return batch

    def take_messages(self, entries: Iterable[Entry]) -> list[Submit | Abort]:
        """What the worker must be told, now that these waiting entries are to be placed."""
        messages: list[Submit | Abort] = [Abort(self._aborts)] if self._aborts else []
        self._aborts, requests = [], []
        in_order = sorted(entries, key=lambda entry: entry.arrival)
        for _, group in itertools.groupby(in_order, lambda entry: id(entry.request)):
            siblings = list(group)
            requests.append(replace(siblings[0].request, choices=[entry.choice() for entry in siblings]))
            self.placed |= {entry.id: self.waiting.pop(entry.id) for entry in siblings}
        return [*messages, Submit(requests)] if requests else messages

    def take_endings(self) -> list[TextPiece]:
        """Of the sequences that ended here, without a worker."""
        endings, self._endings = self._endings, []
        return endings

    def recall(self, entry: Entry) -> None:
        if entry.id in self.placed and not entry.is_recalled:
            entry.is_recalled = True
            self._aborts.append(entry.id)

    def unplace_all(self) -> list[int]:
        """After a failure. Returns the ids that a surviving worker may still hold."""
        held, self._aborts = [*self.placed, *self._aborts], []
        for entry in list(self.placed.values()):
            self._unplace(entry)
            if entry.is_aborted:
                self.end(entry, Ending("abort"))
        return held

    def end(self, entry: Entry, ending: Ending) -> None:
        """For one that is not placed. Any text that was held back goes with the ending."""
        del self.entries[entry.id]
        self.waiting.pop(entry.id, None)
        self.held.pop(entry.id, None)
        if ending.error:  # its tokens may be what brought a detokenizer down
            piece = TextPiece(entry.id, entry.epoch, "", ending=ending)
        else:
            batch = TokenBatch(opened=[(entry.choice(), entry.request.text)], endings={entry.id: ending})
            (piece,) = self._detokenizer.process(batch).pieces
        piece.weight_version = self.weight_version
        self._endings.append(piece)

    def _pause(self, entry: Entry, paused: bool) -> None:
        entry.is_paused = paused
        if paused:
            self.recall(entry)
            self.waiting.pop(entry.id, None)
        elif entry.id not in self.placed and entry.id not in self.held:
            self.waiting[entry.id] = entry

    def _unplace(self, entry: Entry) -> None:
        del self.placed[entry.id]
        entry.epoch += 1
        entry.is_recalled = False
        if not entry.is_paused:
            self.waiting[entry.id] = entry
