"""Runs many seeds, and explains one that fails."""

import contextlib
import logging
import traceback
from collections import Counter

from support.simulation.clock import Violation
from support.simulation.cluster.world import ClusterWorld
from support.simulation.grammars import GrammarWorld
from support.simulation.plugins import PluginWorld

WORLDS = {"cluster": ClusterWorld, "plugin": PluginWorld, "grammar": GrammarWorld}
DEFAULT_SEEDS = range(2000)  # that the test suite runs on the cluster
_LINES_SHOWN = 60


class SeedFailed(AssertionError):
    def __init__(self, kind, seed, cause):
        trace, _ = replay(kind, seed)
        command = f"python benchmarks/simulate.py --kind {kind} --replay {seed}"
        super().__init__(
            "\n".join([f"seed {seed}: {cause}", f"For the whole trace: {command}", *trace[-_LINES_SHOWN:]])
        )
        self.seed = seed
        self.cause = cause


def run_seeds(kind, seeds):
    """Returns the counts of what happened under these seeds. Raises `SeedFailed` at the first that fails."""
    counts = Counter()
    for seed, cause in find_failures(kind, seeds, counts):
        raise SeedFailed(kind, seed, cause)
    return counts


def find_failures(kind, seeds, counts):
    """Yields each seed that fails, with its exception, and adds what happened to `counts`."""
    with _controller_log(logging.NullHandler(), logging.CRITICAL):
        for seed in seeds:
            world = WORLDS[kind](seed)
            try:
                world.run()
            except Exception as error:
                yield seed, error
            counts.update(world.counts)


def replay(kind, seed):
    """Returns the lines of a seed's trace, and whether it passed."""
    trace = []
    world = WORLDS[kind](seed, trace)
    with _controller_log(_TraceHandler(world), logging.INFO):
        try:
            world.run()
        except Violation as error:
            return [*trace, f"FAILED: {error}"], False
        except Exception:
            return [*trace, f"FAILED: {traceback.format_exc()}"], False
    return trace, True


class _TraceHandler(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        self._world.log("log:", record.getMessage())


@contextlib.contextmanager
def _controller_log(handler, level):
    logger = logging.getLogger("continuo")
    old_handlers = logger.handlers
    old_level = logger.level
    propagated = logger.propagate
    logger.handlers = [handler]
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = old_handlers
        logger.setLevel(old_level)
        logger.propagate = propagated
