"""Logprobs of a prompt's own tokens.

Each such token needs a row of logits, so a step scores no more of them than the runner has samples. That
bounds the memory, however long the prompt. Scores are kept by position, so preemption loses none.
"""

import dataclasses

import numpy as np

from continuo.managers.scheduler.scheduler import NOT_A_NUMBER, Scheduler
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.scheduler.step import Step, StepResult


class PromptLogprobs:
    def __init__(self, scheduler: Scheduler, max_samples: int) -> None:
        self._scheduler, self._max_samples = scheduler, max_samples
        self._scoring: dict[int, Sequence] = {}  # by tenancy

    def add_scores(self, step: Step) -> Step:
        """Marks the tokens to score, and shortens the chunks that have too many."""
        for admission in step.admissions:
            if (sequence := self._scheduler.running[admission.row]).scores is not None:
                self._scoring[sequence.tenancy] = sequence
        if not self._scoring:
            return step
        self._scoring = {tenancy: s for tenancy, s in self._scoring.items() if _is_scoring(s, tenancy)}
        counts, samples, scored = step.counts.copy(), step.samples.copy(), np.zeros_like(step.counts)
        spare = self._max_samples - len(counts)  # every entry may have one
        for at in np.flatnonzero(np.isin(step.tenancies, list(self._scoring))).tolist():
            if counts[at] > spare + 1:
                counts[at], samples[at] = spare + 1, False
            spare -= counts[at] - 1
            unscored = self._scoring[int(step.tenancies[at])].prompt_length - 1 - step.starts[at]
            scored[at] = min(max(unscored, 0), counts[at])
        return dataclasses.replace(step, counts=counts, samples=samples, scored=scored)

    def observe(self, step: Step, result: StepResult) -> None:
        """Call it before the step is committed."""
        if step.scored is None:
            return
        ends = step.scored.cumsum()
        for at in np.flatnonzero(step.scored).tolist():
            tenancy, start, count = int(step.tenancies[at]), int(step.starts[at]), int(step.scored[at])
            if (sequence := self._scoring.get(tenancy)) is None or not _is_scoring(sequence, tenancy):
                continue
            assert sequence.scores is not None
            scores = list(filter(None, result.scores[ends[at] - count : ends[at]]))
            sequence.scores[start : start + count] = scores
            if len(scores) < count:
                self._scheduler.abort(sequence.id, NOT_A_NUMBER)
            elif len(sequence.scores) == sequence.prompt_length - 1:
                self._scheduler.report.prompt_logprobs[sequence.id], sequence.scores = sequence.scores, None


def _is_scoring(sequence: Sequence, tenancy: int) -> bool:
    return sequence.row is not None and sequence.tenancy == tenancy and sequence.scores is not None
