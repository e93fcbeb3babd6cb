"""Finds a request that keeps bringing a child down.

A failure is a strike against each sequence that may have been running, and a few more tokens clear its record.
Sequences with two strikes go on trial: they run one at a time, on a worker of their own, until they are cleared.
One that has three strikes, two of them earned alone, is failed. So a single stray kill never costs a request.
"""

import heapq
import itertools
from dataclasses import dataclass

from continuo.engine.orchestrator.ledger import Entry, Ledger
from continuo.managers.messages import Choice, Finish, Request, Sampling

_TOKENS_TO_CLEAR = 4
_SILENT_AFTER_S = 1.0  # several missed beats


@dataclass(slots=True)
class _Record:
    strikes: int = 0
    strikes_alone: int = 0
    cleared_at: int = 0  # a count of output tokens


class Suspects:
    def __init__(self, ledger: Ledger, most_running: int) -> None:
        self._ledger, self._most_running = ledger, most_running
        self._records: dict[Entry, _Record] = {}
        self._probe_ids = itertools.count(-1, -1)
        self.court: str | None = None  # the worker that is kept for trials

    @property
    def on_trial(self) -> list[Entry]:
        return [entry for entry, record in self._records.items() if record.strikes >= 2 and not entry.is_paused]

    def strike(self, place: str = "", last_heard: float = float("inf")) -> Entry | None:
        """Call it on a failure, while the sequences are still placed. Returns the culprit, if that is now known."""
        self._forget_cleared()
        self.court = place if self.court is None else self.court  # it has no work to lose, and no other is put at risk
        # One that was sent to a child that had already fallen silent never ran.
        there = self._ledger.placed_at[place].values()
        placed = [entry for entry in there if entry.placed_time < last_heard + _SILENT_AFTER_S]
        for entry in heapq.nsmallest(self._most_running, placed, key=lambda entry: (entry.request.priority, entry.id)):
            record = self._records.setdefault(entry, _Record())
            record.strikes += 1
            record.strikes_alone += len(placed) == 1
            record.cleared_at = len(entry.token_ids) + _TOKENS_TO_CLEAR
            if record.strikes >= 3 and record.strikes_alone >= 2:
                return entry
        return None

    def convict(self, culprit: Entry, cause: str) -> None:
        ending = Finish("abort", error=f"this request was dropped, because each time that it ran, {cause}")
        for entry in [entry for entry in self._ledger.entries.values() if entry.request is culprit.request]:
            self._ledger.drop(entry, ending)
        self._records.clear()
        # If this harmless request is answered, the failures were the culprit's and the engine is sound.
        sampling, choice = Sampling(seed=0, max_tokens=1), Choice(next(self._probe_ids))
        self._ledger.add(Request(prompt_token_ids=[0], choices=[choice], sampling=sampling), may_be_held=False)
        self._records[self._ledger.entries[choice.sequence_id]] = _Record(strikes=2, cleared_at=1)  # so it runs alone

    def hold_court(self, places: list[str]) -> Entry | None:
        """While any sequence is on trial, empties one of these workers. Returns the next to place there."""
        self._forget_cleared()
        ledger, on_trial = self._ledger, set(self.on_trial)
        if not (on_trial and places):
            self.court = None
            return None
        if self.court is None or self.court not in places:
            self.court = min(places, key=lambda name: len(ledger.placed_at[name]))
        for entry in ledger.placed_at[self.court].values():
            if entry not in on_trial:
                ledger.recall(entry)
        # A prompt that has yet to give a token is the likeliest cause.
        due = [entry for entry in on_trial if entry.id in ledger.waiting and not ledger.placed_at[self.court]]
        return min(due, key=lambda entry: (bool(entry.token_ids), entry.id), default=None)

    def unsuspected(self) -> list[Entry]:
        """The waiting sequences that may be placed anywhere but in the court."""
        on_trial = set(self.on_trial)
        return [entry for entry in self._ledger.waiting.values() if entry not in on_trial]

    def _forget_cleared(self) -> None:
        self._records = {
            entry: record
            for entry, record in self._records.items()
            if entry.id in self._ledger.entries and len(entry.token_ids) < record.cleared_at
        }
