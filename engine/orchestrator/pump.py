"""The loop of a thread that owns some children's links. Other threads send it commands."""

import contextlib
import queue
import socket
import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq

_CHECK_INTERVAL_S = 0.1
Readers = dict[Any, Callable[[], object]]


class Driven(Protocol):
    @property
    def changes(self) -> int:
        """A count that rises when `readers` would give another answer."""

    def readers(self) -> Readers:
        """What to call when each socket has a message."""

    def apply(self, command: Any) -> None: ...

    def check(self) -> None:
        """Called several times a second. It raises once there is no way on."""

    def dispatch(self) -> None:
        """Called after whatever has happened."""


class Pump:
    def __init__(self) -> None:
        self._commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._is_stopping = False

    def send(self, command: Any) -> None:
        self._commands.put(command)
        self._ring()

    def stop(self) -> None:
        self._is_stopping = True
        self._ring()

    def run(self, driven: Driven, after_turn: Callable[[], None] = lambda: None) -> None:
        next_check, changes = 0.0, -1
        while not self._is_stopping:
            if changes != driven.changes:
                changes, poller = driven.changes, zmq.Poller()
                readers: Readers = {self._bell.fileno(): lambda: self._bell.recv(4096), **driven.readers()}
                for source in readers:
                    poller.register(source, zmq.POLLIN)
            for source, _ in poller.poll(int(_CHECK_INTERVAL_S * 1000)):
                readers[source]()
            while not self._commands.empty():
                driven.apply(self._commands.get())
            if time.monotonic() >= next_check:
                driven.check()
                next_check = time.monotonic() + _CHECK_INTERVAL_S
            driven.dispatch()
            after_turn()

    def close(self) -> None:
        self._bell.close()
        self._bell_push.close()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # full, so it is ringing already; or closed
            self._bell_push.send(b"\0")
