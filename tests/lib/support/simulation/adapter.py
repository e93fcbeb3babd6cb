"""Drives the supervisor from a simulated world, by standing in for its clock, sockets and processes."""

import contextlib
import functools
from collections import deque
from types import SimpleNamespace
from unittest import mock

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator import children, crew, dispatcher, handovers, ledger, reports, supervisor
from continuo.engine.orchestrator.base import AddWorker, Change, DrainWorker, Pause
from continuo.managers.control_messages import DeviceAssignment, LoadModel, LoadTokenizer, WorkerState
from continuo.managers.messages import Abort, Submit
from support.simulation.model import VOCABULARY

_current = SimpleNamespace(front=None)


@contextlib.contextmanager
def patched():
    clock = SimpleNamespace(monotonic=lambda: _current.front.world.now)
    with contextlib.ExitStack() as stack:
        for module, name, value in [
            *((module, "time", clock) for module in (children, crew, handovers, ledger, reports, supervisor)),
            (dispatcher, "secrets", SimpleNamespace(token_hex=lambda _: str(_current.front.world.random.random()))),
            (crew, "Child", _new_child),
            (crew, "restore_folder", lambda folder: None),
            (crew, "LocalProcess", lambda role, serial, contact, folder: _current.front.start_detokenizer(serial)),
            (supervisor, "LocalLauncher", lambda *_: _current.front),
            (supervisor, "SocketFactory", lambda *_: _current.front),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        yield


def _new_child(name, *arguments):
    _current.name = name
    return children.Child(name, *arguments)


class _Receiver(deque):
    address = ""
    socket = SimpleNamespace(poll=lambda _: None)
    has_message = deque.__len__
    receive = deque.popleft
    close = deque.clear


class _Process:
    pid = 1

    def __init__(self, child):
        self.code = None
        self.stop = child.stop
        self.is_stopped = lambda: child.is_suspended
        self.is_placed = lambda: True
        self.ending = lambda: self.code


class Front:
    network = None

    def __init__(self, world):
        self.world = world
        self._processes = {}
        self._has_started = False
        _current.front = self
        self._supervisor = supervisor.Supervisor(world.settings, SimpleNamespace(glob=lambda _: ()), world.caller)

    def reserve(self, worker, num_ranks):
        return [DeviceAssignment()] * num_ranks

    def release(self, worker):
        pass

    def receiver(self, *_, **__):
        return _Receiver()

    def sender(self, address):
        return SimpleNamespace(send=self.world.by_address[address].send, was_cut=lambda: False, close=lambda: None)

    def start_detokenizer(self, serial):
        return self._spawn(serial, _current.name.removesuffix("detokenizer").strip() or "worker", "detokenizer", 0)

    def _spawn(self, serial, name, role, rank):
        self._processes[serial] = _Process(self.world.spawn(serial, name, role, rank))
        return self._processes[serial]

    def start(self, worker=None, rank=0, serial=0, contact=None):
        if worker:
            return self._spawn(serial, worker, "worker", rank)
        world = self.world
        self._supervisor.roster.hire_first()
        setup = LoadModel(world.settings, world.description, WorkerState(world.files))
        return self._supervisor.load(setup, LoadTokenizer(None), VOCABULARY)

    def submit(self, request):
        self._turn(self._supervisor.apply, Submit([request]))

    def abort(self, sequence_ids):
        self._turn(self._supervisor.apply, Abort(sequence_ids))

    def pause(self, sequence_ids, paused):
        self._turn(self._supervisor.apply, Pause(sequence_ids, paused))

    def call(self, call):
        resolve = functools.partial(self.world.caller.resolve, call.id)
        done = SimpleNamespace(set_result=resolve, set_exception=resolve)
        if call.kind == "add":
            command = AddWorker(done, call.target)
        elif call.kind == "drain":
            command = DrainWorker(done, call.target)
        else:
            flushes = call.kind == "flush"
            command = Change(done, call.staged, call.version, call.has_weights, call.has_cache, flushes, call.aborts)
        self._turn(self._supervisor.apply, command)

    def on_message(self, fake, message):
        for replica in self._supervisor.roster.crews.values():
            for child in replica.children:
                if child.serial == fake.id:
                    child.control.append(message)
                    self._turn(child.read_control)

    def on_text(self, fake, batch):
        for replica in self._supervisor.roster.crews.values():
            if replica.detokenizer and replica.detokenizer.serial == fake.id:
                self._turn(self._supervisor._deliver, replica, _Receiver([batch]))

    def on_exit(self, fake, code):
        self._processes[fake.id].code = code

    def tick(self):
        self._turn(self._supervisor.check)

    def workers(self):
        return self._supervisor.workers()

    def tables(self):
        tracker = self._supervisor.ledger
        transfers = self._supervisor._dispatcher.handovers
        return {
            "sequences": tracker.entries | tracker.placed | tracker.waiting | tracker.parked | tracker.held,
            "transfers": transfers.open | transfers._of,
            "inbound counts": {name: count for name, count in transfers.inbound.items() if count},
            "suspects": self._supervisor._suspects._records,
        }

    def _turn(self, function, *arguments):
        if self.world.is_over:
            return
        try:
            function(*arguments)
            self._supervisor.dispatch()
        except EngineError as error:
            self.world.on_fatal(str(error))
        if self._supervisor.max_model_len and not self._has_started:
            self._has_started = True
            self.world.on_started()
