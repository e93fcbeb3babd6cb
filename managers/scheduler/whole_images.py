"""Keeps an image in one step, for models in which its tokens see one another.

A chunk that would end inside an image ends before it, and so may be left out of the step. The most urgent prompt
always moves, as long as a step has room for one token of each row and a whole image.
"""

import dataclasses

import numpy as np

from continuo.managers.scheduler.cache_group import Running
from continuo.managers.scheduler.step import Step


def with_whole_images(step: Step, running: Running) -> Step:
    """Returns the step with no chunk that ends inside an image."""
    counts = step.counts.copy()
    for entry in np.flatnonzero(~step.samples).tolist():  # one that samples has passed all its images
        start = int(step.starts[entry])
        end = start + int(counts[entry])
        for image in running[int(step.rows[entry])].extras.images:
            if image.start < end < image.end:
                counts[entry] = max(image.start - start, 0)
    if np.array_equal(counts, step.counts):
        return step
    kept = counts > 0
    return dataclasses.replace(
        step,
        rows=step.rows[kept],
        row_generations=step.row_generations[kept],
        starts=step.starts[kept],
        counts=counts[kept],
        samples=step.samples[kept],
        drafts=None if step.drafts is None else step.drafts[kept],
        scored=None if step.scored is None else np.minimum(step.scored, counts)[kept],
    )
