"""Finds a request that keeps bringing a child down.

A crash counts against each sequence that the worker may have been working on, and a few more tokens clear its record.
Sequences with two crashes are isolated: they run one at a time, on a replica kept for them, until they are cleared.
One that has three crashes, two of them alone, is failed. So a single stray kill never costs a request.
"""

import heapq
import itertools
from collections.abc import Set
from dataclasses import dataclass

from continuo.managers.cluster.requests import FINISHED, RequestTracker, TrackedSequence
from continuo.managers.messages import Choice, Finish, Request, Sampling

_CRASHES_TO_ISOLATE = 2
_CRASHES_TO_FAIL = 3
_CRASHES_ALONE_TO_FAIL = 2
_TOKENS_TO_CLEAR = 4
_SILENT_AFTER_S = 1.0  # several missed heartbeats
_ARRIVAL_S = 10.0  # a worker has taken a request in by then, however busy it is


@dataclass(slots=True)
class _Record:
    sequence: TrackedSequence
    crashes: int = 0
    crashes_alone: int = 0
    cleared_at: int = 0  # a count of output tokens


class Quarantine:
    """Keeps the suspects' records, and chooses the replica on which they run alone."""

    def __init__(self, tracker: RequestTracker, max_num_seqs: int) -> None:
        self._tracker = tracker
        self._max_num_seqs = max_num_seqs
        self._probe_ids = itertools.count(-1, -1)
        self.records: dict[int, _Record] = {}  # by sequence id
        self.isolation_replica: str | None = None
        self._unconfirmed_aborts: dict[str, tuple[float, set[int]]] = {}  # by replica: when, and of which sequences

    @property
    def is_active(self) -> bool:
        """Whether `next_isolated` may have something to do."""
        return bool(self.records) or self.isolation_replica is not None

    def record_unconfirmed_aborts(self, replica: str, sequence_ids: list[int], now: float) -> None:
        """Notes that a worker was told to abort these, and has no detokenizer through which to confirm it."""
        _, earlier = self._unconfirmed_aborts.get(replica, (now, set()))
        self._unconfirmed_aborts[replica] = (now, earlier | set(sequence_ids))

    def take_leftovers(self, replica: str, last_heard: float) -> set[int]:
        """Returns the aborted sequences that a worker which has now failed may have been stuck on all along."""
        aborted_at, sequence_ids = self._unconfirmed_aborts.pop(replica, (0.0, set()))
        return sequence_ids if last_heard < aborted_at + _SILENT_AFTER_S else set()

    def record_crash(
        self, replica: str, last_heard: float, now: float, leftovers: Set[int] = frozenset()
    ) -> TrackedSequence | None:
        """Counts a crash against a replica's sequences, before they leave it. Returns the culprit, if now known."""
        self._forget_cleared()
        if self.isolation_replica is None:
            self.isolation_replica = replica  # it has no work to lose, and no other replica is put at risk
        # One that was sent to a child that had already fallen silent never ran.
        placed = [
            sequence
            for sequence in self._tracker.on_replica(replica).values()
            if sequence.placed_at < last_heard + _SILENT_AFTER_S
        ]
        oldest = heapq.nsmallest(self._max_num_seqs, placed, key=lambda item: (item.request.priority, item.id))
        batch_ids = {sequence.id for sequence in oldest}
        for sequence in placed:
            if sequence.id in batch_ids or len(sequence.token_ids) > sequence.placed_length:
                tokens_to_clear = _TOKENS_TO_CLEAR
            elif _may_crash_while_queued(sequence, min(last_heard, now)):
                tokens_to_clear = 1  # which shows that it has got past the queue
            else:
                continue
            record = self.records.setdefault(sequence.id, _Record(sequence))
            record.cleared_at = max(record.cleared_at, len(sequence.token_ids) + tokens_to_clear)
            record.crashes += 1
            if len(placed) == 1 and leftovers <= {sequence.id}:
                record.crashes_alone += 1
            if record.crashes >= _CRASHES_TO_FAIL and record.crashes_alone >= _CRASHES_ALONE_TO_FAIL:
                return sequence
        return None

    def fail_request(self, culprit: TrackedSequence, cause: str) -> None:
        """Ends every choice of the culprit's request with an error, and clears all other suspects."""
        tracker = self._tracker
        finish = Finish("abort", error=f"this request was dropped, because each time that it ran, {cause}")
        for sequence in list(tracker.sequences.values()):
            if sequence.request_number == culprit.request_number:
                tracker.drop(sequence, finish)
        # If this harmless request is answered, the failures were the culprit's and the engine is sound.
        probe_id = next(self._probe_ids)
        probe = Request(prompt_token_ids=[0], choices=[Choice(probe_id)], sampling=Sampling(seed=0, max_tokens=1))
        tracker.add(probe, may_be_blocked=False)
        self.records = {probe_id: _Record(tracker.sequences[probe_id], _CRASHES_TO_ISOLATE, cleared_at=1)}

    def next_isolated(self, candidates: list[str]) -> TrackedSequence | None:
        """Empties one of these replicas while any sequence is isolated. Returns the next sequence to run there."""
        self._forget_cleared()
        isolated = self._isolated()
        if not (isolated and candidates):
            self.isolation_replica = None
            return None
        tracker = self._tracker
        if self.isolation_replica is None or self.isolation_replica not in candidates:
            self.isolation_replica = min(candidates, key=lambda name: len(tracker.on_replica(name)))
        if placed := tracker.on_replica(self.isolation_replica):
            for sequence in placed.values():
                if sequence.id not in isolated:
                    tracker.recall(sequence)
            return None
        waiting = [sequence for sequence in isolated.values() if sequence.id in tracker.waiting]
        # A prompt that has yet to give a token is the likeliest cause.
        return min(waiting, key=lambda sequence: (bool(sequence.token_ids), sequence.id), default=None)

    def unsuspected(self) -> list[TrackedSequence]:
        """Returns the waiting sequences that may be placed anywhere but on the isolation replica."""
        isolated = self._isolated()
        return [sequence for sequence in self._tracker.waiting.values() if sequence.id not in isolated]

    def _isolated(self) -> dict[int, TrackedSequence]:
        return {
            sequence_id: record.sequence
            for sequence_id, record in self.records.items()
            if record.crashes >= _CRASHES_TO_ISOLATE and not record.sequence.is_paused
        }

    def _forget_cleared(self) -> None:
        self.records = {
            sequence_id: record
            for sequence_id, record in self.records.items()
            if record.sequence.state is not FINISHED and len(record.sequence.token_ids) < record.cleared_at
        }


def _may_crash_while_queued(sequence: TrackedSequence, crashed_at: float) -> bool:
    """Whether a worker may have been working on a sequence outside its batch: on its arrival, images or grammar."""
    request = sequence.request
    return bool(request.extras.images or request.sampling.grammar) or crashed_at - sequence.placed_at < _ARRIVAL_S
