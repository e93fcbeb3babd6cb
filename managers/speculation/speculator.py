"""Decides which sequences get drafts, and how many, so that speculation stops when it does not save time.

Gains and costs are counted in plain steps: an accepted draft saves one, and making and checking a draft costs a
part of one. A sequence drafts in runs. A run lasts while its own net gain is not negative, and its drafts lengthen
as they are accepted. A new run begins only while the engine's net gain is not negative. That sum takes in every gain
and cost, and a small allowance with each step, so the allowance is all that useless drafts can cost for long.
While drafts are saving time, a run that is cheap to begin need not wait until another's long prompt is made up for.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from continuo.managers.scheduler.drafts import confirmed, with_drafts
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import BlockTableEntry, Step, StepResult

_ALLOWANCE_PER_STEP = 0.01
_LIKELY_GAIN_PER_TOKEN = 0.25  # of those that are still to come
_MAX_NET_GAIN = 4.0  # of a run or of the engine, so that old gains do not excuse a long streak of misses


class Proposer(Protocol):
    token_cost: float  # of making one draft

    def can_propose(self, sequence: Sequence) -> bool: ...

    def num_unprocessed_tokens(self, sequence: Sequence) -> int:
        """Returns how many of the sequence's tokens it must process before it can draft."""

    def process(self, sequence: Sequence, count: int) -> None:
        """Processes `count` of those tokens, which is not all of them."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        """Returns at most that many drafts for each sequence, whose blocks already have space for them."""


@dataclass(slots=True)
class _Run:
    """A stretch of steps in which one sequence gets drafts."""

    row_generation: int
    net_gain: float
    draft_length: int = 1


class Speculator:
    def __init__(
        self,
        scheduler: Scheduler,
        proposer: Proposer,
        max_draft_length: int,
        step_tokens: int,
        max_processed_tokens: int,
    ) -> None:
        """Drafts fill a step up to `step_tokens`, where it takes about three times as long as with one token.

        The proposer processes at most `max_processed_tokens` in a step, so that running streams keep moving.
        """
        self._scheduler = scheduler
        self._proposer = proposer
        self._max_draft_length = max_draft_length
        self._step_tokens = step_tokens
        self._max_processed_tokens = max_processed_tokens
        check_cost = min(2 / step_tokens, 0.25)
        self._draft_cost = check_cost + proposer.token_cost
        self._process_cost = check_cost * proposer.token_cost  # of one token
        self._starting_gain = 2 * self._draft_cost  # a new run can afford two misses
        self._net_gain = 0.0
        self._is_saving_time = False
        self._runs: dict[int, _Run] = {}  # by row

    def will_draft(self) -> bool:
        """Returns whether the next step is likely to get drafts. They need the last step's tokens, so no overlap."""
        running = self._scheduler.running
        if len(running) >= self._step_tokens:
            return False
        return any(self._may_draft(row, sequence) for row, sequence in running.items())

    def add_drafts(self, step: Step) -> Step:
        """Returns the step with whatever drafts are worth making. No other step may be in flight."""
        spare_tokens = self._step_tokens - int(step.counts.sum())
        if spare_tokens <= 0:
            return step
        running = self._scheduler.running
        rows = [row for row in step.rows[step.samples].tolist() if self._may_draft(row, running[row])]
        wanted: dict[int, tuple[Sequence, int]] = {}  # by row
        new_blocks: list[BlockTableEntry] = []
        process_budget = self._max_processed_tokens
        for num_served, row in enumerate(rows):
            sequence = running[row]
            run = self._run_of(row, sequence)
            if run is None:
                run = _Run(sequence.row_generation, self._starting_gain)
                self._runs[row] = run
            num_unprocessed = self._proposer.num_unprocessed_tokens(sequence)
            if num_unprocessed <= process_budget:
                fair_share = -(-spare_tokens // (len(rows) - num_served))
                count, blocks = self._scheduler.admit_drafts(row, min(run.draft_length, fair_share))
                if not count:
                    continue
                wanted[row] = (sequence, count)
                spare_tokens -= count
                new_blocks += blocks
            elif process_budget:
                self._proposer.process(sequence, process_budget)
            num_processed = min(num_unprocessed, process_budget)
            process_budget -= num_processed
            self._net_gain -= num_processed * self._process_cost
        if not wanted:
            return step
        drafts = self._proposer.propose(list(wanted.values()))
        return with_drafts(step, dict(zip(wanted, drafts, strict=True)), new_blocks)

    def observe(self, step: Step, result: StepResult) -> None:
        """Counts what a step's drafts gained and cost."""
        self._net_gain += _ALLOWANCE_PER_STEP
        if step.drafts is not None:
            is_draft = step.drafts >= 0
            rows = step.rows[is_draft]
            accepted = confirmed(step, result)[is_draft]
            for row in np.unique(rows).tolist():
                outcomes = accepted[rows == row].tolist()
                self._update_run(row, len(outcomes), outcomes.count(True))
        self._net_gain = min(self._net_gain, _MAX_NET_GAIN)

    def _update_run(self, row: int, num_drafted: int, num_accepted: int) -> None:
        run = self._runs[row]
        gain = num_accepted - num_drafted * self._draft_cost
        self._net_gain += gain
        run.net_gain = min(run.net_gain + gain, _MAX_NET_GAIN)
        if num_accepted == num_drafted:
            run.draft_length = min(2 * num_drafted, self._max_draft_length)
        else:
            run.draft_length = max(1, num_accepted)
        self._is_saving_time = run.net_gain > self._starting_gain
        if run.net_gain < 0:
            del self._runs[row]

    def _run_of(self, row: int, sequence: Sequence) -> _Run | None:
        run = self._runs.get(row)
        return run if run and run.row_generation == sequence.row_generation else None

    def _may_draft(self, row: int, sequence: Sequence) -> bool:
        if self._run_of(row, sequence) is None and not self._may_begin_run(sequence):
            return False
        return self._proposer.can_propose(sequence)

    def _may_begin_run(self, sequence: Sequence) -> bool:
        if self._net_gain < 0 and not self._is_saving_time:
            return False
        cost = self._proposer.num_unprocessed_tokens(sequence) * self._process_cost
        likely_gain = (sequence.max_length - len(sequence.token_ids)) * _LIKELY_GAIN_PER_TOKEN
        return cost <= likely_gain and (self._net_gain >= 0 or cost <= _MAX_NET_GAIN)
