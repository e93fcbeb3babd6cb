import time

from continuo.managers.cluster import stats


class BusyShare(stats.BusyShare):
    def __init__(self) -> None:
        super().__init__(time.monotonic())

    def mark(self, compute_s: float, now: float = 0) -> None:
        super().mark(compute_s, time.monotonic())
