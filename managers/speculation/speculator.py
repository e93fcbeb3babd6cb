"""Decides who gets drafts, and how many, so that speculation pays or stops.

Costs are counted in plain steps: an accepted draft saves one, and making and checking a draft costs a part
of one. A sequence drafts in runs. A run lasts while its own credit does, and its drafts lengthen as they
are accepted. A new run begins only while the engine's account is not in debt. That account takes every gain
and cost, and a small allowance with each step, so the allowance is all that useless drafts can cost for long.
While drafts are paying, a run that is cheap to begin need not wait for the debt of another's long prompt.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from continuo.managers.scheduler.drafts import confirmed, with_drafts
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Step, StepResult

_ALLOWANCE = 0.01
_LIKELY_SAVING = 0.25  # for each token that is still to come
_MOST_SAVED = 4.0  # by a run or by the engine, so that old gains do not pay for a long streak of misses


class Proposer(Protocol):
    token_cost: float  # of making one draft

    def has_idea(self, sequence: Sequence) -> bool: ...

    def unread(self, sequence: Sequence) -> int:
        """The tokens that it must read before it can draft."""

    def read(self, sequence: Sequence, count: int) -> None:
        """Reads that many of them, which is not all."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        """At most that many tokens for each sequence, whose blocks already have room for them."""


@dataclass(slots=True)
class _Run:
    tenancy: int
    credit: float
    length: int = 1


class Speculator:
    def __init__(
        self, scheduler: Scheduler, proposer: Proposer, longest_draft: int, step_tokens: int, most_read: int
    ) -> None:
        """Drafts fill a step up to `step_tokens`, where it takes about thrice as long as with one token.

        The proposer reads at most `most_read` tokens in a step, so that running streams keep moving.
        """
        self._scheduler, self._proposer = scheduler, proposer
        self._longest_draft, self._step_tokens, self._most_read = longest_draft, step_tokens, most_read
        self._check_cost = min(2 / step_tokens, 0.25)
        self._draft_cost = self._check_cost + proposer.token_cost
        self._read_cost = self._check_cost * proposer.token_cost
        self._account, self._is_paying = 0.0, False
        self._runs: dict[int, _Run] = {}  # by row

    def is_keen(self) -> bool:
        """Whether the next step is likely to get drafts. They need the last step's tokens, which ends overlap."""
        running = self._scheduler.running
        return len(running) < self._step_tokens and any(self._may_draft(*seat) for seat in running.items())

    def add_drafts(self, step: Step) -> Step:
        """No other step may be in flight."""
        spare = self._step_tokens - int(step.counts.sum())
        if spare <= 0:
            return step
        running = self._scheduler.running
        rows = [row for row in step.rows[step.samples].tolist() if self._may_draft(row, running[row])]
        wanted, new_blocks, may_read = {}, [], self._most_read
        for served, row in enumerate(rows):
            sequence = running[row]
            if (run := self._run_of(row, sequence)) is None:
                run = self._runs[row] = _Run(sequence.tenancy, 2 * self._draft_cost)
            unread = self._proposer.unread(sequence)
            reading = min(unread, may_read)
            if reading < unread:
                if reading:
                    self._proposer.read(sequence, reading)
            else:
                share = -(-spare // (len(rows) - served))
                count, blocks = self._scheduler.make_room(row, min(run.length, share))
                if not count:
                    continue
                wanted[row], spare = (sequence, count), spare - count
                new_blocks += blocks
            may_read -= reading
            self._account -= reading * self._read_cost
        if not wanted:
            return step
        return with_drafts(step, dict(zip(wanted, self._proposer.propose([*wanted.values()]), strict=True)), new_blocks)

    def observe(self, step: Step, result: StepResult) -> None:
        self._account += _ALLOWANCE
        if step.drafts is not None:
            is_draft = step.drafts >= 0
            rows, right = step.rows[is_draft], confirmed(step, result)[is_draft]
            for row in np.unique(rows).tolist():
                self._settle(row, right[rows == row].tolist())
        self._account = min(self._account, _MOST_SAVED)

    def _settle(self, row: int, right: list[bool]) -> None:
        run, gain = self._runs[row], sum(right) - len(right) * self._draft_cost
        self._account += gain
        run.credit = min(run.credit + gain, _MOST_SAVED)
        run.length = min(2 * len(right), self._longest_draft) if all(right) else max(1, sum(right))
        self._is_paying = run.credit > 2 * self._draft_cost
        if run.credit < 0:
            del self._runs[row]

    def _run_of(self, row: int, sequence: Sequence) -> _Run | None:
        run = self._runs.get(row)
        return run if run and run.tenancy == sequence.tenancy else None

    def _may_draft(self, row: int, sequence: Sequence) -> bool:
        return bool(self._run_of(row, sequence) or self._may_begin(sequence)) and self._proposer.has_idea(sequence)

    def _may_begin(self, sequence: Sequence) -> bool:
        if self._account < 0 and not self._is_paying:
            return False
        cost, tokens_left = (
            self._proposer.unread(sequence) * self._read_cost,
            sequence.max_length - len(sequence.token_ids),
        )
        return cost <= tokens_left * _LIKELY_SAVING and (self._account >= 0 or cost <= _MOST_SAVED)
