"""Decides who gets drafts, and how many, so that speculation pays or stops.

Costs are counted in plain steps: an accepted draft saves one, and making and checking a draft costs a part
of one. A sequence drafts in runs. A run lasts while its own credit does, and its drafts lengthen as they
are accepted. A new run begins only while the engine's account is not in debt. That account takes every gain
and cost, and a small allowance with each step, so the allowance is all that useless drafts can cost for long.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from continuo.managers.scheduler.drafts import confirmed, with_drafts
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Step, StepResult

_ALLOWANCE = 0.01
_MOST_SAVED = 4.0  # by a run or by the engine, so that old gains do not pay for a long streak of misses


class Proposer(Protocol):
    token_cost: float  # of making one draft

    def has_idea(self, sequence: Sequence) -> bool: ...

    def unread(self, sequence: Sequence) -> int:
        """The tokens that it must read before it can draft."""

    def propose(self, wanted: list[tuple[Sequence, int]]) -> list[list[int]]:
        """At most that many tokens for each sequence, whose blocks already have room for them."""


@dataclass(slots=True)
class _Run:
    tenancy: int
    credit: float
    length: int = 1


class Speculator:
    def __init__(self, scheduler: Scheduler, proposer: Proposer, longest_draft: int, step_tokens: int) -> None:
        """Drafts fill a step up to `step_tokens`, where it takes about thrice as long as with one token."""
        self._scheduler, self._proposer = scheduler, proposer
        self._longest_draft, self._step_tokens = longest_draft, step_tokens
        self._check_cost = min(2 / step_tokens, 0.25)
        self._draft_cost = self._check_cost + proposer.token_cost
        self._account = 0.0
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
        wanted, new_blocks = {}, []
        for served, row in enumerate(rows):
            sequence = running[row]
            run = self._run_of(row, sequence) or _Run(sequence.tenancy, 2 * self._draft_cost)
            share = -(-spare // (len(rows) - served))
            count, blocks = self._scheduler.make_room(row, min(run.length, share))
            new_blocks += blocks
            if count:
                self._runs[row], wanted[row] = run, (sequence, count)
                self._account -= self._proposer.unread(sequence) * self._proposer.token_cost * self._check_cost
                spare -= count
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
        if run.credit < 0:
            del self._runs[row]

    def _run_of(self, row: int, sequence: Sequence) -> _Run | None:
        run = self._runs.get(row)
        return run if run and run.tenancy == sequence.tenancy else None

    def _may_draft(self, row: int, sequence: Sequence) -> bool:
        return (self._account >= 0 or self._run_of(row, sequence) is not None) and self._proposer.has_idea(sequence)
