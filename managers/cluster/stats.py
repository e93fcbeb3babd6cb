"""The figures of each replica, and their sum for the whole engine."""

_BUSY_WINDOW_S = 2.0


class BusyShare:
    """The share of the last seconds that a worker spent computing, from 0 to 1."""

    def __init__(self, now: float) -> None:
        self.value = 0.0
        self._marked_at = now
        self._compute_s = 0.0

    def mark(self, compute_s: float, now: float) -> None:
        """Takes the worker's total time in its steps so far."""
        elapsed = now - self._marked_at
        if elapsed >= _BUSY_WINDOW_S:
            self.value = min(max((compute_s - self._compute_s) / elapsed, 0), 1)
            self._marked_at = now
            self._compute_s = compute_s
