"""Ends the sequences of a model that pools. Each asks for one token, and gets a vector in its place."""

import dataclasses

import numpy as np

from continuo.managers.messages import Finish
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Step, StepResult

_NOT_A_NUMBER = Finish("abort", error="the model's output was not finite")


def commit_vectors(scheduler: Scheduler, step: Step, result: StepResult) -> None:
    """Commits a step whose result has vectors, and puts each into its sequence's finish."""
    assert result.vectors is not None
    finishes = {}
    for entry in np.flatnonzero(step.samples).tolist():
        sequence = scheduler.running.get(int(step.rows[entry]))
        if sequence and sequence.row_generation == step.row_generations[entry]:
            vector = result.vectors[entry]
            is_finite = np.isfinite(vector).all()
            finishes[sequence.id] = Finish("stop", vector=vector.tobytes()) if is_finite else _NOT_A_NUMBER
    scheduler.commit(dataclasses.replace(step, samples=np.zeros_like(step.samples)), result)
    scheduler.report.finishes |= finishes
