"""The blocking API's streams."""

import threading
from collections.abc import Sequence
from typing import Any, Self

from continuo.entrypoints.base_engine import BaseEngine, BaseStream
from continuo.entrypoints.progress import Progress
from continuo.managers.outputs import Delta, Result
from continuo.managers.sampling_params import Params


class Stream(BaseStream):
    """An iterator of `Delta`s."""

    def __init__(
        self,
        engine: BaseEngine,
        prompts: Sequence[Any],
        params: Params | Sequence[Params],
        session_id: str | None = None,
    ) -> None:
        super().__init__(engine, prompts, params, session_id)
        self._arrived = threading.Event()
        self._handle.queue.wake = self._arrived.set
        self._handle.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._unread:
            self._handle.collector.keeps_logprobs = False  # a reader of deltas never sees the results
            self._unread += self._next_deltas()
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def _next_deltas(self) -> list[Delta]:
        """Waits for deltas, and returns all that have arrived. The list is empty only at the end."""
        try:
            deltas = self._handle.poll()
            while not deltas and not self._handle.finished:
                self._arrived.wait()
                self._arrived.clear()
                deltas = self._handle.poll()
            if self._handle.has_exports(deltas):
                self._handle.export(deltas)
        except BaseException:  # Ctrl-C, or the failure of one of the call's sequences
            self.abort()
            raise
        return deltas

    def _results(self, use_tqdm: bool) -> list[Result]:
        """Reads the stream to its end, and returns a result for each prompt."""
        try:
            with Progress(self._handle.collector, use_tqdm) as progress:
                while self._next_deltas():
                    progress.update()
        finally:
            self.abort()
        return self._handle.collector.results
