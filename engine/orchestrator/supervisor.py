"""Keeps a worker and a detokenizer running, and keeps every accepted request on its way through them.

A child that dies or hangs is replaced, on new links, so nothing that it sent can arrive late. A new worker gets a
new detokenizer too. A worker's ranks are replaced together. A worker outlives its detokenizer, and keeps its
weights and its prefix cache.
"""

import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import zmq
from msgspec.structs import replace

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator.base import Listener
from continuo.engine.orchestrator.children import Child, Fault, restore_folder
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.orchestrator.links import Connect, Links, LoadModel, LoadTokenizer
from continuo.engine.orchestrator.steward import Steward
from continuo.engine.orchestrator.suspects import Suspects
from continuo.engine.orders import Order, Seat
from continuo.managers.messages import Abort, Stats, TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0
_SOUND_AFTER_S = 60.0  # without a failure, even if there was no work to prove it
_FAILED_LOAD_WEIGHT = 3  # an error that a child reports while loading is unlikely to pass


class Supervisor:
    def __init__(self, folder: Path, listener: Listener, num_ranks: int) -> None:
        self._folder, self._listener = folder, listener
        self._ranks = ["worker", *(f"worker rank {rank}" for rank in range(1, num_ranks))]
        self._roles = dict.fromkeys(self._ranks, "worker") | {"detokenizer": "detokenizer"}  # by name
        self._ordered: Order | None = None  # the last that the present worker was sent
        self._links = Links(folder)
        self._serials = itertools.count()
        self.children: dict[str, Child] = {}
        self.max_model_len = 0  # known once the first worker has loaded
        self.is_recovering = False
        self.restarts = 0
        self._failures = 0  # since the engine last gave a token
        self._failed_at = self._respawn_at = self._serving_since = 0.0
        self._longest_load_s = float("inf")

    def spawn(self) -> None:
        restore_folder(self._folder)
        for name, role in self._roles.items():
            if name not in self.children:
                child = Child(name, role, next(self._serials), self._folder, self._links)
                self.children = self.children | {name: child}  # a new dict, because other threads read it
                if self.max_model_len:
                    self._set_up(child)

    def load(self, model: LoadModel, tokenizer: LoadTokenizer, vocabulary: Vocabulary) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._settings, self._began = model.settings, time.monotonic()
        self.ledger = Ledger(vocabulary)
        self.steward = Steward(self.ledger, model.state)
        self._suspects = Suspects(self.ledger, model.settings.max_num_seqs)
        for child in self.children.values():
            self._set_up(child)

    def sockets(self) -> Iterator[zmq.Socket[bytes]]:
        for child in self.children.values():
            yield from (receiver.socket for receiver in (child.control, child.text) if receiver)

    def read(self, socket: zmq.Socket[bytes]) -> None:
        for child in self.children.values():
            if socket is child.control.socket:
                child.read_control()
            elif child.text and socket is child.text.socket:
                self._deliver(child.text.receive())

    def check(self) -> None:
        """Call it several times a second. It raises once there is no way on."""
        limits, has_order = (self._settings.watchdog_timeout, self._longest_load_s), self.steward.order is not None
        faults = [(own.fault(*limits, has_order and own.role == "worker"), own) for own in self.children.values()]
        if found := sorted(((fault, child) for fault, child in faults if fault), key=lambda pair: pair[0].is_echo):
            fault, child = found[0]
            return self._recover(child.role, fault, is_failed_load=bool(fault.text and not child.ready))
        now = time.monotonic()
        if len(self.children) < len(self._roles) and now >= self._respawn_at:
            self.restarts += 1
            try:
                self.spawn()
            except (OSError, zmq.ZMQError) as error:  # such as no memory to fork with
                cause = f"a child process could not be started: {error}"
                is_whole = all(name in self.children for name in self._ranks)
                self._recover("detokenizer" if is_whole else "worker", Fault(cause, cause), is_failed_load=False)
        elif self._serving_since and now - self._serving_since > _SOUND_AFTER_S and not self.ledger.placed:
            self._failures = 0

    def dispatch(self) -> None:
        if (worker := self.children.get("worker")) and worker.verdicts:
            self.steward.answer(worker.verdicts.pop())
        self.steward.advance()
        if endings := self.ledger.take_endings():
            self._listener.deliver(TextBatch(endings))
        if len(self.children) < len(self._roles) or not all(child.ready for child in self.children.values()):
            return
        if not self._serving_since:
            self._begin_serving()
        for message in self.ledger.take_messages(self._suspects.may_run()):
            self.children["worker"].inbox.send(message)
        if (order := self.steward.order) and order is not self._ordered:
            self.children["worker"].inbox.send(order)
            self._ordered = order
        self.is_recovering = bool(self._suspects.on_trial)

    def stop(self) -> None:
        self._retire("worker", "detokenizer")
        self._links.close()

    def _set_up(self, child: Child) -> None:
        """The worker comes first."""
        worker = self.children["worker"]
        if child.role == "detokenizer":
            child.inbox.send(self._tokenizer)
            return worker.inbox.send(Connect(child.serial))
        rank, meeting = self._ranks.index(child.name), str(self._folder / f"ranks-{worker.serial}")
        seat = Seat(device_index=rank, neighbours=len(self._ranks))
        child.inbox.send(replace(self._model, state=self.steward.state, seat=seat, rank=rank, meeting=meeting))
        self._ordered = None

    def _begin_serving(self) -> None:
        self._serving_since = time.monotonic()
        if self.max_model_len:
            logger.warning("recovered in %.1f s", self._serving_since - self._failed_at)
            return
        ready = self.children["worker"].ready
        assert ready is not None
        self.max_model_len = ready.max_model_len
        # Requests were accepted for this length, so a later worker must not settle for less.
        self._model.settings = replace(self._settings, max_model_len=self.max_model_len)
        self._longest_load_s = 10 * max(self._serving_since - self._began, self._settings.watchdog_timeout)

    def _deliver(self, batch: TextBatch) -> None:
        batch = self.ledger.record(batch)
        if self._failures and any(
            piece.token_id is not None or (piece.ending and piece.ending.vector) for piece in batch.pieces
        ):
            self._failures = 0
        self._listener.deliver(batch)

    def _recover(self, role: str, fault: Fault, is_failed_load: bool) -> None:
        if not self.max_model_len:
            raise ValueError(fault.text) if fault.is_bad_input else EngineError(fault.report)
        if self._failures >= self._settings.max_restarts:
            spent = "; restarts have not helped (--max-restarts)" if self._failures else ""
            raise EngineError(f"{fault.cause}{spent}")
        self.is_recovering = True
        logger.warning("%s; restarting it (sequences to resume: %d)", fault.report, len(self.ledger.entries))
        if self._serving_since:
            self._serving_since, self._failed_at = 0.0, time.monotonic()
        culprit = self._suspects.strike() if fault.may_be_a_requests else None
        held = self.ledger.unplace_all()
        if culprit:
            logger.error("dropping a request that keeps bringing the %s down", role)
            self._suspects.convict(culprit, fault.cause)
        self._retire(role, "detokenizer")
        if role == "worker":
            self.steward.lose_worker(fault.cause)
        if worker := self.children.get("worker"):
            worker.inbox.send(Abort(held))
        self._listener.deliver(TextBatch(stats=Stats()))
        delay = min(_FIRST_DELAY_S * 2 ** min(self._failures - 1, 16), _LONGEST_DELAY_S) if self._failures else 0
        self._respawn_at = time.monotonic() + delay
        self._failures += _FAILED_LOAD_WEIGHT if is_failed_load else 1

    def _retire(self, *roles: str) -> None:
        retired = [child for child in self.children.values() if child.role in roles]
        self.children = {name: child for name, child in self.children.items() if child not in retired}
        for child in retired:
            child.stop()
