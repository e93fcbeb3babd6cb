"""The fake clock, which jumps from one event to the next, and the links whose messages it delays."""

import heapq
import itertools
import random
from collections import Counter

from support.simulation.trace import trace_line

START = 1000.0  # a monotonic clock does not start at zero


class Violation(AssertionError):
    """The controller broke one of its promises."""


class Clock:
    """A queue of timed events, with the run's random numbers and its record of what happened."""

    def __init__(self, seed, trace):
        self.random = random.Random(seed)
        self.now = START
        self.trace = trace  # a list of lines, or None to keep none
        self.counts = Counter()
        self.latency = self.pick((0.001, 0.005, 0.02))
        self.chance_of_delay = self.pick((0.0, 0.03, 0.1))
        self.events = []
        self.serials = itertools.count()  # they order events of the same time

    def at(self, time, function, *arguments):
        heapq.heappush(self.events, (time, next(self.serials), function, arguments))

    def after(self, delay, function, *arguments):
        heapq.heappush(self.events, (self.now + delay, next(self.serials), function, arguments))

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, options):
        """Returns one of the options, faster than `random.choice` does."""
        return options[int(self.random.random() * len(options))]

    def log(self, *parts):
        if self.trace is not None:
            self.trace.append(trace_line(self.now - START, parts))

    def record(self, what, *details):
        """Counts something that happened, and puts it in the trace."""
        self.counts[what] += 1
        if self.trace is not None:
            self.log(f"** {what}", *details)


class Link:
    """Carries messages one way, in order, each after a random delay. Two links keep no order between them."""

    __slots__ = ("_clock", "_last_arrival", "_receive")

    def __init__(self, clock, receive):
        self._clock = clock
        self._receive = receive
        self._last_arrival = 0.0

    def send(self, message, receive=None):
        clock = self._clock
        draw = clock.random.random()
        delay = 0.3 * clock.random.random() if draw < clock.chance_of_delay else draw * clock.latency
        arrival = clock.now + delay
        if arrival > self._last_arrival:
            self._last_arrival = arrival
        heapq.heappush(clock.events, (self._last_arrival, next(clock.serials), receive or self._receive, (message,)))
