"""A progress bar that appears once a batch has turned out to be long."""

import time
from typing import NoReturn

from tqdm import tqdm

from continuo.managers.collector import OutputCollector

_APPEARS_AFTER_S = 2.0


class Progress:
    """Shows how many of a call's outputs have finished. A call with one prompt gets no bar."""

    def __init__(self, collector: OutputCollector, enabled: bool) -> None:
        self._collector = collector
        self._enabled = enabled and len(collector.results) > 1
        self._began = time.monotonic()
        self._bar: tqdm[NoReturn] | None = None

    def __enter__(self) -> "Progress":
        if self._enabled:
            total = self._collector.num_outputs
            self._bar = tqdm(desc="Generating", total=total, unit="output", delay=_APPEARS_AFTER_S, miniters=0)
        return self

    def update(self) -> None:
        if self._bar is not None:
            collector = self._collector
            rate = collector.num_tokens / (time.monotonic() - self._began)
            self._bar.set_postfix_str(f"{rate:.0f} tokens/s", refresh=False)
            self._bar.update(collector.num_outputs - collector.num_unfinished - self._bar.n)

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
