"""The clock, the links and the run loop that every kind of simulation shares."""

import heapq
import itertools
import random
from collections import Counter

from support.simulation.trace import trace_line

START = 1000.0  # a monotonic clock does not start at zero
_DEADLINE_S = 600.0
_MOST_EVENTS = 200_000
_FIRST_TICK_S = 0.1
_LONGEST_WATCHED_TICK_S = 1.0  # the watchdog takes a longer gap for a pause of the whole machine
_LONGEST_TICK_S = 8.0


class Violation(AssertionError):
    """The controller broke one of its promises."""


class World:
    """A queue of timed events, and the children that are alive in it. The clock jumps from one event to the next.

    A subclass sets `front`, the adapter that drives the controller, and says what is still `unfinished`.
    """

    def __init__(self, seed, trace=None):
        self.random = random.Random(seed)
        self.now = START
        self.trace = trace  # a list of lines, or None to keep none
        self.counts = Counter()  # of what happened
        self.children = []  # that the front has started and has not stopped
        self.front = None
        self.watchdog_timeout = 3.0
        self.latency = self.random.choice((0.001, 0.005, 0.02))
        self.chance_of_delay = self.random.choice((0.0, 0.03, 0.1))
        self.is_over = False
        self._events = []
        self._serials = itertools.count()
        self._tick_interval = _FIRST_TICK_S
        self._next_tick = float("inf")

    def at(self, time, function, *arguments):
        heapq.heappush(self._events, (time, next(self._serials), function, arguments))

    def after(self, delay, function, *arguments):
        heapq.heappush(self._events, (self.now + delay, next(self._serials), function, arguments))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        """Returns one of the options. It takes a third of the time of `random.choice`."""
        return options[int(self.random.random() * len(options))]

    def log(self, *parts):
        if self.trace is not None:
            self.trace.append(trace_line(self.now - START, parts))

    def record(self, what, *details):
        """Counts something that happened, and puts it in the trace."""
        self.counts[what] += 1
        self.log(f"** {what}", *details)

    def run(self):
        """Runs until all work is done and nothing is held. Raises `Violation` if that never happens."""
        self.tick_soon()
        events = self._events
        for _ in range(_MOST_EVENTS):
            self.now, _, function, arguments = heapq.heappop(events)
            function(*arguments)
            if self.is_over:
                return
            if self.now > START + _DEADLINE_S:
                break
        raise Violation(f"the run never came to rest: {'; '.join(self.unfinished())}")

    def unfinished(self):
        """Yields a description of each thing that is still under way or still held."""
        raise NotImplementedError

    def tick_soon(self):
        """Makes ticks frequent again. They thin out while nothing goes wrong, since they are most of a run's cost."""
        self._tick_interval = _FIRST_TICK_S
        time = self.now + _FIRST_TICK_S * self.random.random()
        if time < self._next_tick:
            self._next_tick = time
            self.at(time, self._tick)

    def _tick(self):
        if self.now != self._next_tick:  # an earlier tick has taken its place
            return
        longest = _LONGEST_TICK_S
        overdue = self.now - (self.watchdog_timeout - _LONGEST_WATCHED_TICK_S - _FIRST_TICK_S)
        for child in self.children:
            if not child.is_running:
                longest = _LONGEST_WATCHED_TICK_S
            elif child.last_heartbeat < overdue:
                child.send_heartbeat()
        self._tick_interval = min(2 * self._tick_interval, longest)
        self._next_tick = self.now + self._tick_interval
        self.at(self._next_tick, self._tick)
        self.log("tick")
        self.front.tick()
        if next(self.unfinished(), None) is None:
            self.is_over = True


class Link:
    """Carries messages one way, in order, each after a random delay. Two links keep no order between them."""

    __slots__ = ("_last_arrival", "_receive", "_world")

    def __init__(self, world, receive):
        self._world = world
        self._receive = receive
        self._last_arrival = 0.0

    def send(self, message):
        self.call(self._receive, message)

    def call(self, function, argument):
        """Calls the function once everything that was sent before has arrived."""
        world = self._world
        draw = world.random.random()
        delay = 0.3 * world.random.random() if draw < world.chance_of_delay else draw * world.latency
        arrival = world.now + delay
        if arrival > self._last_arrival:
            self._last_arrival = arrival
        world.at(self._last_arrival, function, argument)
