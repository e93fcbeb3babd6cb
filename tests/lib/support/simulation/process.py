"""A fake child process: it starts, loads, sends heartbeats, and can be killed or frozen."""

import signal
from collections import deque

from continuo.managers.control_messages import Failure, Heartbeat, Hello, Usage
from support.simulation.world import Link

_HEARTBEAT = Heartbeat(Usage())


class FakeProcess:
    """What all children do. A subclass has a `turn`, which is one pass through the real child's loop."""

    def __init__(self, world, child_id, name):
        self.world = world
        self.id = child_id
        self.name = f"{name}#{child_id}"
        self.address = f"inbox-{child_id}"
        self.is_alive = True
        self.is_running = True  # alive, and not frozen
        self.is_suspended = False  # frozen by SIGSTOP, which its parent can see
        self.is_ready = False
        self.has_excuse = False  # something has gone wrong that gives the front a reason to stop it
        self.last_heartbeat = world.now
        self.inbox = deque()
        self._has_said_hello = False
        self._is_busy = True
        self._loses_messages = False
        self._from_front = Link(world, self.receive)
        self._control = Link(world, self._reach_front)
        world.children.append(self)
        world.after(0.01 * world.random.random(), self._resume)

    def __repr__(self):
        return self.name

    # What the front does to it.

    def send(self, message):
        self.world.log("front ->", self, message)
        self._from_front.send(message)

    def stop(self):
        self.world.log("front stops", self)
        self.world.children.remove(self)
        self.world.tick_soon()
        self.is_alive = False
        self.is_running = False

    # What goes wrong with it.

    def kill(self, code=-signal.SIGKILL):
        if not self.is_alive:
            return
        self.send_heartbeat()
        self.is_alive = False
        self.is_running = False
        self.is_suspended = False
        self._loses_messages = code < 0 and self.world.chance(0.3)  # they were still in its own buffers
        self.on_fault()
        self._control.call(self._report_exit, code)

    def fail(self, text, is_secondary=False):
        """Reports an exception and exits, as a child does."""
        if self.is_running:
            self.report(Failure(text, "", False, is_secondary))
            self.kill(0)

    def freeze(self, is_suspended, seconds=None):
        """Stops it for some seconds, or for good."""
        if not self.is_running:
            return
        self.send_heartbeat()
        self.is_running = False
        self.is_suspended = is_suspended
        self.on_fault()
        self.world.tick_soon()
        if seconds is not None:
            self.world.after(seconds, self.thaw)

    def thaw(self):
        if self.is_alive:
            self.world.log(self, "thaws")
            self.is_running = True
            self.is_suspended = False
            self.send_heartbeat()
            self.wake()

    def on_fault(self):
        self.has_excuse = True

    # Its own loop.

    def receive(self, message):
        self.inbox.append(message)
        self.wake()

    def wake(self):
        if self._is_busy or not self.is_running:
            return
        if not self._has_said_hello:
            self._has_said_hello = True
            self.report(Hello(self.address, self.id + 1))
        seconds = self.turn()
        if seconds is not None:
            self._is_busy = True
            self.world.after(seconds, self._resume)

    def turn(self):
        """Does some work. Returns how long that takes, or None to wait until something wakes it."""
        raise NotImplementedError

    def announce(self, ready):
        self.is_ready = True
        self.last_heartbeat = self.world.now
        self.report(ready)

    def report(self, message):
        self._control.send(message)

    def send_heartbeat(self):
        """Sends one at once. Only those that matter are simulated: the last, and any that holds off the watchdog."""
        if self.is_ready and self.is_running:
            self.last_heartbeat = self.world.now
            self.world.front.on_message(self, _HEARTBEAT)

    def _resume(self):
        self._is_busy = False
        self.wake()

    def _reach_front(self, message):
        if not self._loses_messages:
            self.world.log("front <-", self, message)
            self.world.front.on_message(self, message)

    def _report_exit(self, code):
        self.world.log("front <-", self, "exited with", code)
        self.world.front.on_exit(self, code)
        self.world.tick_soon()
