"""Keeps a worker and a detokenizer running, and keeps every accepted request on its way through them.

A child that dies or hangs is replaced, on new links, so nothing that it sent can arrive late. A new worker gets a
new detokenizer too. A worker outlives its detokenizer, and keeps its weights and its prefix cache.
"""

import itertools
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import zmq
from msgspec.structs import replace

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator.base import Command, Listener
from continuo.engine.orchestrator.children import ROLES, Child, Fault, restore_folder
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.orchestrator.links import Connect, Links, LoadModel, LoadTokenizer
from continuo.engine.orchestrator.suspects import Suspects
from continuo.managers.messages import Abort, Stats, TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0
_SOUND_AFTER_S = 60.0  # without a failure, even if there was no work to prove it
_FAILED_LOAD_WEIGHT = 3  # an error that a child reports while loading is unlikely to pass


class Supervisor:
    def __init__(self, folder: Path, listener: Listener) -> None:
        self._folder, self._listener = folder, listener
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
        for role in ROLES:
            if role not in self.children:
                child = Child(role, next(self._serials), self._folder, self._links)
                self.children = self.children | {role: child}  # a new dict, because other threads read it
                if self.max_model_len:
                    self._set_up(child)

    def load(self, model: LoadModel, tokenizer: LoadTokenizer, vocabulary: Vocabulary) -> None:
        self._setups: dict[str, LoadModel | LoadTokenizer] = {"worker": model, "detokenizer": tokenizer}
        self._settings, self._began = model.settings, time.monotonic()
        self.ledger = Ledger(vocabulary)
        self._suspects = Suspects(self.ledger, model.settings.max_num_seqs)
        for child in self.children.values():
            self._set_up(child)

    def sockets(self) -> Iterator[zmq.Socket[bytes]]:
        for child in self.children.values():
            yield from (receiver.socket for receiver in (child.control, child.text) if receiver)

    def apply(self, command: Command) -> None:
        self.ledger.apply(command)

    def read(self, socket: zmq.Socket[bytes]) -> None:
        for child in self.children.values():
            if socket is child.control.socket:
                child.read_control()
            elif child.text and socket is child.text.socket:
                self._deliver(child.text.receive())

    def check(self) -> None:
        """Call it several times a second. It raises once there is no way on."""
        for child in self.children.values():
            if fault := child.fault(self._settings.watchdog_timeout, self._longest_load_s):
                return self._recover(child.role, fault, is_failed_load=bool(fault.text and not child.ready))
        now = time.monotonic()
        if len(self.children) < len(ROLES) and now >= self._respawn_at:
            self.restarts += 1
            try:
                self.spawn()
            except (OSError, zmq.ZMQError) as error:  # such as no memory to fork with
                cause = f"a child process could not be started: {error}"
                self._recover("detokenizer", Fault(cause, cause), is_failed_load=False)
        elif self._serving_since and now - self._serving_since > _SOUND_AFTER_S and not self.ledger.placed:
            self._failures = 0

    def dispatch(self) -> None:
        if endings := self.ledger.take_endings():
            self._listener.deliver(TextBatch(endings))
        if len(self.children) < len(ROLES) or not all(child.ready for child in self.children.values()):
            return
        if not self._serving_since:
            self._begin_serving()
        for message in self.ledger.take_messages(self._suspects.may_run()):
            self.children["worker"].inbox.send(message)
        self.is_recovering = bool(self._suspects.on_trial)

    def stop(self) -> None:
        self._retire(*self.children)
        self._links.close()

    def _set_up(self, child: Child) -> None:
        """The worker comes first."""
        child.inbox.send(self._setups[child.role])
        if child.role == "detokenizer":
            self.children["worker"].inbox.send(Connect(child.serial))

    def _begin_serving(self) -> None:
        self._serving_since = time.monotonic()
        if self.max_model_len:
            logger.warning("recovered in %.1f s", self._serving_since - self._failed_at)
            return
        ready, setup = self.children["worker"].ready, self._setups["worker"]
        assert ready is not None
        assert isinstance(setup, LoadModel)
        self.max_model_len = ready.max_model_len
        # Requests were accepted for this length, so a later worker must not settle for less.
        setup.settings = replace(setup.settings, max_model_len=self.max_model_len)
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
        if worker := self.children.get("worker"):
            worker.inbox.send(Abort(held))
        self._listener.deliver(TextBatch(stats=Stats()))
        delay = min(_FIRST_DELAY_S * 2 ** min(self._failures - 1, 16), _LONGEST_DELAY_S) if self._failures else 0
        self._respawn_at = time.monotonic() + delay
        self._failures += _FAILED_LOAD_WEIGHT if is_failed_load else 1

    def _retire(self, *roles: str) -> None:
        retired = [child for role, child in self.children.items() if role in roles]
        self.children = {role: child for role, child in self.children.items() if role not in roles}
        for child in retired:
            child.stop()
