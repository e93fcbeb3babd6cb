"""Admits requests: not while draining, and not beyond the queue's depth."""

import contextlib
from collections.abc import Iterator

from starlette.exceptions import HTTPException

from continuo.configs.derived import stage_sizes
from continuo.configs.errors import InvalidRequestError
from continuo.configs.settings import EngineSettings

_RETRY_SOON = {"Retry-After": "1"}


class Gate:
    def __init__(self, settings: EngineSettings) -> None:
        decoders = sum(size for stage, size in stage_sizes(settings).items() if stage in ("worker", "decode"))
        self._capacity = decoders * settings.max_num_seqs + settings.max_queued_requests
        self.open_sequences = 0
        self.is_draining = False

    @contextlib.contextmanager
    def admit(self, sequences: int) -> Iterator[None]:
        """The room is taken before tokenising, so that a burst cannot slip past the limit."""
        self.refuse_if_draining()
        if sequences > self._capacity:
            message = f"this request asks for {sequences} outputs, and the server holds at most {self._capacity}"
            raise InvalidRequestError(f"{message} (--max-queued-requests)", "n")
        if self.open_sequences + sequences > self._capacity:
            raise HTTPException(429, "the queue is full (--max-queued-requests); try again soon", _RETRY_SOON)
        self.open_sequences += sequences
        try:
            yield
        finally:
            self.open_sequences -= sequences

    def refuse_if_draining(self) -> None:
        if self.is_draining:
            raise HTTPException(503, "the server is shutting down", _RETRY_SOON | {"Connection": "close"})
