"""Brings children down, and keeps count, so that the checks know which failures the controller could not avoid."""

import signal
from collections import Counter

_FAILED_LOAD_WEIGHT = 3  # as the restart limit counts it
POISON_EFFECTS = ("signal", "signal", "exception", "exception", "hang")


class Faults:
    """A child's `group` names all the children that are restarted together, such as a replica's."""

    def __init__(self, world):
        self._world = world
        self.spawn_failures = []  # for each of the next attempts to start a child: an error, or None
        self.load_failures = 0  # that are still to come
        self.total = 0
        self.stray = 0  # that no live request caused
        self._weight = Counter()  # by group
        self._open = Counter()  # by group: the failures that it has yet to recover from

    def kill(self, child=None):
        child = child or self.pick_child()
        if child:
            self.note(child.group, "kill", child)
            child.kill()

    def freeze(self):
        world = self._world
        child = self.pick_child()
        if child:
            seconds = world.pick((0.3, 1.5, 5.0, None, None) if world.watchdog_timeout else (0.3, 5.0))
            self.note(child.group, "freeze", child, seconds)
            child.freeze(world.chance(0.8), seconds)

    def break_restart(self):
        """Kills a child, and makes the next few attempts to start one fail."""
        world = self._world
        if world.chance(0.5):
            self.spawn_failures += [world.pick((None, "no memory", "no memory", "no descriptors")) for _ in range(3)]
        else:
            self.load_failures += world.pick((1, 1, 2))
        self.kill()

    def poison(self, child, effect, is_live, what):
        """Has a request bring a child down. It is `is_live` unless its caller has seen it end."""
        self.note(child.group, what, child, is_stray=not is_live)
        if effect == "hang" and self._world.watchdog_timeout:
            child.freeze(is_suspended=False)
        elif effect == "exception":
            child.fail("RuntimeError: poisoned")
        else:
            child.kill(-signal.SIGSEGV)

    def fails_to_load(self, child):
        """Returns whether this load was chosen to fail, and if so ends the child."""
        if not self.load_failures:
            return False
        self.load_failures -= 1
        self.note(child.group, "failed load")
        child.fail("the device is out of memory")
        return True

    def pick_child(self):
        running = [child for child in self._world.children if child.is_running]
        return self._world.pick(running) if running else None

    def children_of(self, group):
        return [child for child in self._world.children if child.group == group]

    def note(self, group, what, *details, is_stray=True):
        self._world.record(what, group, *details)
        self.excuse(group)
        self.total += 1
        if is_stray:
            self.stray += 1
        self._open[group] += 1
        self._weight[group] += _FAILED_LOAD_WEIGHT if what == "failed load" else 1

    def note_recovery(self, group):
        if group in self._open and all(child.is_running for child in self.children_of(group)):
            del self._open[group]

    def count_open(self):
        """Returns the number of earlier failures that the front may notice only from now on."""
        return sum(self._open.values())

    def excuse(self, group):
        for child in self.children_of(group):
            child.has_excuse = True

    def explains_kill(self, child):
        return child.has_excuse or child.group in self._open

    def has_used_restarts(self, group=None):
        """Whether this group, or else any, has failed often enough that the controller may give it up."""
        weight = self._weight[group] if group else max(self._weight.values(), default=0)
        return weight > self._world.max_restarts
