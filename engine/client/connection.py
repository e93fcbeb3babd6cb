"""What requests and sessions need of a running engine."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Protocol

from continuo.configs.errors import EngineError
from continuo.engine.client.outputs import OutputDemux
from continuo.managers.cluster.commands import CallRejected, Pause
from continuo.managers.messages import Abort, Submit


class CommandSink(Protocol):
    """The part of an orchestrator that requests use."""

    def send(self, command: Submit | Abort | Pause | CallRejected) -> None: ...

    def new_request_id(self) -> str: ...


class EngineConnection:
    """Sends commands to an engine, and tells whether it can take them. Safe from several threads."""

    def __init__(self, orchestrator: CommandSink, outputs: OutputDemux, is_asleep: Callable[[], bool]) -> None:
        self.send = orchestrator.send
        self.new_request_id = orchestrator.new_request_id
        self.outputs = outputs
        self.is_asleep = is_asleep
        self._pid = os.getpid()

    @property
    def is_forked(self) -> bool:
        """Whether this process is a fork of the one that built the engine."""
        return os.getpid() != self._pid

    def check_alive(self) -> None:
        """Raises `EngineError` if the engine has failed or closed, or belongs to another process."""
        if self.outputs.failure:
            raise EngineError(self.outputs.failure)
        if self.is_forked:
            raise EngineError("an engine cannot be used after a fork; build another in this process")

    @contextlib.contextmanager
    def report_rejection(self) -> Iterator[None]:
        """Tells the orchestrator if the block raises, so that other SPMD ranks do not wait for this call."""
        try:
            yield
        except Exception as error:
            self.send(CallRejected(str(error)))
            raise
