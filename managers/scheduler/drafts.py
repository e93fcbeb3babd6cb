"""Drafted tokens in a step.

Each is an entry of its own, of one token, after the entry that it continues. It is sampled like any other,
and it counts only if the entry before it sampled that very token. So a draft cannot change an answer.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from continuo.managers.scheduler.step import Step, StepResult


def with_drafts(step: Step, drafts: dict[int, list[int]], new_blocks: list[tuple[int, int, int]]) -> Step:
    """`drafts` is by row, for rows that sample."""
    tokens = [[-1, *drafts.get(row, ())] for row in step.rows.tolist()]
    entries = np.arange(len(tokens)).repeat([len(own) for own in tokens])
    ahead = np.array([place for own in tokens for place in range(len(own))])
    return dataclasses.replace(
        step,
        new_blocks=np.concatenate([step.new_blocks, np.array(new_blocks, np.int64).reshape(-1, 3)]),
        rows=step.rows[entries],
        tenancies=step.tenancies[entries],
        starts=step.starts[entries] + np.where(ahead > 0, step.counts[entries] - 1 + ahead, 0),
        counts=np.where(ahead > 0, 1, step.counts[entries]),
        samples=step.samples[entries],
        drafts=np.array([token for own in tokens for token in own], np.int32),
    )


def confirmed(step: Step, result: StepResult) -> NDArray[np.bool_]:
    """The entries that are no drafts, or that are right and follow no wrong one."""
    assert step.drafts is not None
    sampled = np.zeros(len(step.rows) + 1, np.int32)
    sampled[1:][step.samples] = result.token_ids
    is_draft = step.drafts >= 0
    misses = (is_draft & (step.drafts != sampled[:-1])).cumsum()
    return np.asarray(misses == np.maximum.accumulate(misses * ~is_draft))
