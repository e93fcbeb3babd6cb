"""A child's sign of life. It is sent only when work has moved, so a stuck main thread falls silent too."""

import threading
import time
from collections.abc import Callable

import zmq

from continuo.engine.orchestrator.sockets import Receiver, Sender
from continuo.managers.control_messages import Heartbeat, Usage

_INTERVAL_S = 0.2


class HeartbeatSender:
    def __init__(
        self, own_link: Sender, progress: Callable[[], int] = lambda: 0, usage: Callable[[], Usage] = Usage
    ) -> None:
        """`progress` is a count that rises inside a long step."""
        self.turns = 0  # of the child's loop
        threading.Thread(target=self._run, args=(own_link, progress, usage), daemon=True).start()

    def turn(self) -> None:
        self.turns += 1

    def wait_for(
        self, link: Receiver | Sender, event: int = zmq.POLLIN, idle: Callable[[], None] = lambda: None
    ) -> None:
        """Waiting for work, or for room, is no hang."""
        self.turn()
        while not link.socket.poll(int(_INTERVAL_S * 1000), event):
            idle()
            self.turn()

    def _run(self, link: Sender, progress: Callable[[], int], usage: Callable[[], Usage]) -> None:
        seen = None
        while True:
            if (now := (self.turns, progress())) != seen:
                link.send(Heartbeat(usage()))
            seen = now
            time.sleep(_INTERVAL_S)
