"""Every live sequence's request and delivered output, from which any worker can take it up again.

A sequence is *placed* while a worker has it, and otherwise waits here. It loses its place when a child fails,
or when it is recalled: the worker is told to abort it, and that ending goes no further than this ledger. Each
placing has a new epoch, and pieces from an earlier one are dropped. While the worker is being changed, new
sequences are *held*. One that is between two stages is *parked*.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from continuo.engine.orchestrator.base import Pause
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.detokenizer.text import TextStream
from continuo.managers.messages import (
    Abort,
    Choice,
    Finish,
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
    place: str = ""  # the worker that has it
    placed_length: int = 0  # of its output, then
    placed_time: float = 0.0
    hands_over: bool = False  # that worker is to make one token, and the next stage the rest
    bound_for: str | None = None  # the worker that a handover has prepared; empty if it found none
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
        self.placed_at: defaultdict[str, dict[int, Entry]] = defaultdict(dict)
        self.parked: dict[int, Entry] = {}
        self.handed_over: list[Entry] = []  # newly parked, by their first token
        self.held: dict[int, Entry] = {}
        self.weight_version: WeightVersion = 0
        self.on_turn_end: Callable[[Entry], None] = lambda _: None  # for a session's sequences
        self._is_holding = False
        self._arrivals = itertools.count()
        self._vocabulary, self._detokenizer = vocabulary, DetokenizerManager(vocabulary)
        self._aborts: defaultdict[str, list[int]] = defaultdict(list)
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
                self._aborts[entry.place].append(entry.id)
            else:
                self.end(entry, Finish("abort"))

    def record(self, batch: TextBatch, place: str = "") -> TextBatch:
        """Notes what a worker's detokenizer sent, and returns the part that is the caller's."""
        if batch.overrun:
            self._aborts[place] += batch.overrun
        kept = []
        for piece in batch.pieces:
            entry = self.placed.get(piece.sequence_id)
            if entry is None or entry.epoch != piece.epoch:
                continue
            if entry.epoch:
                piece.num_cached_tokens = 0  # it would count the sequence's own earlier work
            goes_on = entry.hands_over and self._reopen(entry, piece)
            if not piece.ending:
                assert piece.token_id is not None
                entry.token_ids.append(piece.token_id)
                entry.chars += len(piece.text)
                if goes_on:
                    self._hand_over(entry)
            elif entry.is_recalled and not entry.is_aborted and piece.ending == Finish("abort"):
                self._unplace(entry)
                continue
            else:
                del self.placed[entry.id], self.placed_at[entry.place][entry.id], self.entries[entry.id]
                piece.weight_version = self.weight_version
                if entry.request.session:
                    self.on_turn_end(entry)
            kept.append(piece)
        batch.pieces = kept
        return batch

    def take_aborts(self) -> dict[str, list[int]]:
        """By worker. They must reach it before any later request does."""
        aborts, self._aborts = self._aborts, defaultdict(list)
        return aborts

    def place(self, siblings: list[Entry], place: str = "", hands_over: bool = False) -> Request:
        """What the worker must be given. To hand over, they must all have output of one length."""
        request = replace(siblings[0].request, choices=[entry.choice() for entry in siblings])
        for entry in siblings:
            entry.place, entry.placed_length, entry.hands_over = place, len(entry.token_ids), hands_over
            entry.bound_for, entry.placed_time = None, time.monotonic()
            self.placed[entry.id] = self.placed_at[place][entry.id] = self.waiting.pop(entry.id)
        if hands_over:
            return replace(request, sampling=replace(request.sampling, max_tokens=len(siblings[0].token_ids) + 1))
        return request

    def take_messages(self, entries: Iterable[Entry]) -> list[Submit | Abort]:
        """For a sole worker: what it must be told, now that these waiting entries are to be placed."""
        messages: list[Submit | Abort] = [*map(Abort, self.take_aborts().values())]
        requests = list(map(self.place, sibling_groups(entries)))
        return [*messages, Submit(requests)] if requests else messages

    def park(self, entry: Entry) -> None:
        self.waiting.pop(entry.id, None)
        self.parked[entry.id] = entry

    def unpark(self, entry: Entry, bound_for: str | None) -> None:
        del self.parked[entry.id]
        entry.bound_for = bound_for
        self._pause(entry, entry.is_paused)

    def take_endings(self) -> list[TextPiece]:
        """Of the sequences that ended here, without a worker."""
        endings, self._endings = self._endings, []
        return endings

    def recall(self, entry: Entry) -> None:
        if entry.id in self.placed and not entry.is_recalled:
            entry.is_recalled = True
            self._aborts[entry.place].append(entry.id)

    def unplace_all(self, place: str = "") -> list[int]:
        """After a failure there. Returns the ids that a surviving worker may still hold."""
        held = [*self.placed_at[place], *self._aborts.pop(place, ())]
        for entry in list(self.placed_at[place].values()):
            self._unplace(entry)
            if entry.is_aborted:
                self.end(entry, Finish("abort"))
        return held

    def drop(self, entry: Entry, ending: Finish) -> None:
        """Ends it now, wherever it is."""
        if entry.id in self.placed:
            self._aborts[entry.place].append(entry.id)
            self._unplace(entry)
        self.end(entry, ending)

    def end(self, entry: Entry, ending: Finish) -> None:
        """For one that is not placed. Any text that was held back goes with the ending."""
        del self.entries[entry.id]
        for table in (self.waiting, self.held, self.parked):
            table.pop(entry.id, None)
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
        elif not any(entry.id in table for table in (self.placed, self.held, self.parked)):
            self.waiting[entry.id] = entry

    def _reopen(self, entry: Entry, piece: TextPiece) -> bool:
        """Undoes an ending that came only from the limit of one token, and the flush of held text that came with it."""
        if (
            piece.token_id is None
            or not piece.ending
            or piece.ending.error
            or isinstance(piece.ending.stop_reason, int)
        ):
            return False
        stream = TextStream(self._vocabulary, entry.choice(), entry.request.text)
        text = stream.push(piece.token_id)
        if stream.stop_met is None:
            piece.text, piece.ending = text, None
        return piece.ending is None

    def _hand_over(self, entry: Entry) -> None:
        self._unplace(entry)
        if entry.is_aborted:
            return self.end(entry, Finish("abort"))
        self.park(entry)
        self.handed_over.append(entry)

    def _unplace(self, entry: Entry) -> None:
        del self.placed[entry.id], self.placed_at[entry.place][entry.id]
        entry.epoch += 1
        entry.is_recalled = False
        if not entry.is_paused:
            self.waiting[entry.id] = entry


def sibling_groups(entries: Iterable[Entry]) -> list[list[Entry]]:
    """In order of arrival. A group's entries are of one request, and at the same point of their way."""
    in_order = sorted(entries, key=lambda entry: entry.arrival)
    groups = itertools.groupby(in_order, lambda own: (id(own.request), own.bound_for, own.token_ids and own.id))
    return [list(group) for _, group in groups]
