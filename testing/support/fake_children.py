"""Drives a controller with a fake clock, and with children that exist only as ids."""

import signal

from continuo.managers.cluster.events import ChildExited, ChildMessage, Fatal, Kill, Send, Spawn, Tick
from continuo.managers.control_messages import Heartbeat, Usage

TICK_S = 0.1


class FakeChildren:
    """A subclass's `receive` plays the children."""

    def __init__(self, controller):
        self.controller = controller
        self.now = 0.0
        self.events = []  # for the next turn
        self.alive = set()
        self.stopped = set()
        self.spawned_at = []
        self.other_actions = []  # those that are not about a process

    def receive(self, child, message):
        raise NotImplementedError

    def say(self, child, message):
        self.events.append(ChildMessage(child, message))

    def die(self, child, signal_number=signal.SIGKILL):
        self.alive.remove(child)
        self.events.append(ChildExited(child, -signal_number))

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for child in sorted(self.alive - self.stopped):
                self.say(child, Heartbeat(Usage()))
            self.events.append(Tick(frozenset(self.stopped)))
            while self.events:
                events = self.events
                self.events = []
                for action in self.controller.handle(events, self.now):
                    self._perform(action)

    def _perform(self, action):
        if isinstance(action, Spawn):
            self.alive.add(action.child)
            self.spawned_at.append(self.now)
        elif isinstance(action, Send):
            if action.child in self.alive - self.stopped:
                self.receive(action.child, action.message)
        elif isinstance(action, Kill):
            if action.child in self.alive:
                self.die(action.child)
        elif isinstance(action, Fatal):
            raise action.error
        else:
            self.other_actions.append(action)
