"""A model's ranks as threads of this process, over real gloo: far quicker to start than processes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from torch import distributed

from continuo import Engine
from continuo.engine.orchestrator import spmd


class _Group:
    def __init__(self, store, rank, size):
        self.get_group_store = lambda: store
        self.rank = lambda: rank
        self.size = lambda: size


def on_ranks(monkeypatch, size, work, model, **settings):
    """Returns each rank's `work(engine, rank)`, or its error."""
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(spmd, "_shared_name", lambda group: 0)
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.setenv(name, str(size))
    store = distributed.HashStore()

    def run(rank):
        rank_settings = {name: value(rank) if callable(value) else value for name, value in settings.items()}
        with contextlib.ExitStack() as stack:
            try:
                group = _Group(store, rank, size)
                engine = Engine(model, orchestrator="spmd", process_group=group, **rank_settings)
                return work(stack.enter_context(engine), rank)
            except Exception as error:
                return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
