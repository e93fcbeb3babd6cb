"""The front loop never waits for a killed child or a file, and gets over a shortage of descriptors."""

import contextlib
import os
import queue
import resource
import threading
from types import SimpleNamespace

from continuo import Engine
from continuo.engine.orchestrator import front_loop
from continuo.engine.orchestrator.front_loop import FrontLoop
from continuo.managers.cluster.events import ChildExited, Kill, Spawn, Tick
from continuo.managers.control_messages import WorkerReport
from support.engines import children, wait_until


class Echo:
    """A controller that returns every event but a tick as an action."""

    def handle(self, events, now):
        return [event for event in events if not isinstance(event, Tick)]

    def status(self):
        return None


class SlowToDie:
    pid = 1
    exit_code = None

    def is_placed(self):
        return True

    def is_stopped(self):
        return False

    def ending(self):
        return self.exit_code

    def kill(self):
        pass


def test_the_loop_goes_on_while_a_killed_child_lingers_and_its_files_are_removed(monkeypatch):
    may_remove = threading.Event()
    remove_files = front_loop._remove_files
    monkeypatch.setattr(front_loop, "_remove_files", lambda *where: may_remove.wait(10) and remove_files(*where))
    process = SlowToDie()
    launcher = SimpleNamespace(network=None, start=lambda spawn, parent: process, close=lambda: None)
    performed = queue.SimpleQueue()
    loop = FrontLoop("test", Echo(), WorkerReport, performed.put, performed.put, lambda: launcher)
    loop.start()
    try:
        (loop.folder / "files-0").mkdir()
        for event in (Spawn(0, "worker", "worker"), Kill(0), "while it lingers"):
            loop.post(event)
        assert performed.get(timeout=5) == "while it lingers"
        assert loop.processes() == []
        process.exit_code = -9
        assert performed.get(timeout=5) == ChildExited(0, -9)
        loop.post("while its files are removed")
        assert performed.get(timeout=5) == "while its files are removed"
        assert (loop.folder / "files-0").exists()
        may_remove.set()
        wait_until(lambda: not (loop.folder / "files-0").exists())
    finally:
        process.exit_code = -9
        may_remove.set()
        loop.close()
    assert not loop.folder.exists()


def test_a_child_that_has_exited_is_no_longer_listed():
    process = SlowToDie()
    launcher = SimpleNamespace(network=None, start=lambda spawn, parent: process, close=lambda: None)
    performed = queue.SimpleQueue()
    loop = FrontLoop("test", Echo(), WorkerReport, performed.put, performed.put, lambda: launcher)
    loop.start()
    with contextlib.closing(loop):
        loop.post(Spawn(0, "worker", "worker"))
        wait_until(lambda: loop.processes() == [{"role": "worker", "pid": 1}])
        process.exit_code = 1
        assert performed.get(timeout=5) == ChildExited(0, 1)
        assert loop.processes() == []


@contextlib.contextmanager
def no_free_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        with contextlib.suppress(OSError):
            while True:
                stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def test_a_restart_with_no_free_descriptors_is_a_pause(tiny, caplog):
    with Engine(tiny, max_restarts=1) as engine:
        detokenizer = children(engine)["detokenizer"].pid
        with no_free_descriptors():
            os.kill(detokenizer, 9)
            wait_until(lambda: caplog.text.count("Too many open files") >= 2)
            assert engine.client.status == "recovering"
        assert engine.generate("the", {"max_tokens": 1})[0].token_ids
        assert engine.client.restarts == 1
