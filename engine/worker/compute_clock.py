"""Measures the time that a worker spends computing, for its heartbeats."""

import time
from collections.abc import Callable


class ComputeClock:
    """Adds up the time of the steps that computed something. Another thread may read it in the middle of a step."""

    def __init__(self, progress: Callable[[], int]) -> None:
        """`progress` is a count that rises while kernels run."""
        self._progress = progress
        self._progress_at_start = 0
        # The seconds so far, and when any step in progress began. They are one value, so that a reader sees both.
        self._times: tuple[float, float | None] = (0.0, None)

    @property
    def seconds(self) -> float:
        total, began = self._times
        return total if began is None else total + time.monotonic() - began

    def start_step(self) -> None:
        self._progress_at_start = self._progress()
        self._times = (self.seconds, time.monotonic())

    def end_step(self, has_tokens: bool) -> bool:
        """Counts the step if it ran kernels or gave tokens, and returns whether it did."""
        has_computed = has_tokens or self._progress() != self._progress_at_start
        self._times = (self.seconds if has_computed else self._times[0], None)
        return has_computed
