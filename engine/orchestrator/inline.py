"""Wires the managers together by direct calls, on one thread of the caller's process."""

import logging
import queue
import threading
import uuid
from pathlib import Path
from typing import Any

import torch

from continuo.configs.errors import EngineError
from continuo.configs.model import ModelDescription
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.base import Command, Listener
from continuo.engine.orchestrator.leading import RankBroadcaster
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.orchestrator.ranks import RankError
from continuo.engine.orchestrator.steward import Steward
from continuo.engine.worker.worker import Worker
from continuo.managers.control_messages import WorkerState
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_IDLE_TURN_S = 0.2


class InlineOrchestrator:
    is_recovering, restarts = False, 0  # there is no child to restart
    folder = None
    steward: Steward

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()  # None stops the thread
        self._thread: threading.Thread | None = None

    def start(
        self, settings: EngineSettings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary
    ) -> int:
        self.steward = Steward(Ledger(vocabulary), WorkerState(files))
        worker = self._new_worker(settings, model, self.steward.state)
        managers = (worker, DetokenizerManager(vocabulary))
        self._thread = threading.Thread(target=self._run, args=managers, name="continuo-inline", daemon=True)
        self._thread.start()
        return worker.host.max_model_len

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def new_request_id(self) -> str:
        return uuid.uuid4().hex

    def remove_if_killed(self, folder: Path) -> None:
        """There is no child to do it."""

    def processes(self) -> list[dict[str, Any]]:
        return []

    def workers(self) -> list[dict[str, Any]]:
        return []

    def close(self, failure: str | None = None) -> None:
        self._inbox.put(None)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
            torch.cuda.empty_cache()  # or other processes would never get the GPU's memory back

    def _new_worker(
        self, settings: EngineSettings, model: ModelDescription, state: WorkerState
    ) -> RankBroadcaster[Worker]:
        return RankBroadcaster(Worker(settings, model, state), None)

    def _run(self, worker: RankBroadcaster[Worker], detokenizer: DetokenizerManager) -> None:
        steward, ledger = self.steward, self.steward.ledger
        try:
            worker.host.enter_thread()
            while self._take_commands(wait=not (worker.host.has_work or ledger.waiting or steward.is_busy)):
                steward.advance()
                if endings := ledger.take_endings():
                    self._listener.deliver(TextBatch(endings))
                for message in ledger.take_messages(ledger.waiting.values()):
                    worker.handle(message)
                if steward.order and (verdict := worker.handle(steward.order)):
                    steward.answer(verdict)
                if tokens := worker.step():
                    self._listener.deliver(ledger.record(detokenizer.process(tokens)))
            worker.stop()
        except Exception as error:
            is_explained = isinstance(error, EngineError | RankError)
            self._fail(f"the engine failed: {error if is_explained else repr(error)}", is_explained)

    def _fail(self, reason: str, is_explained: bool) -> None:
        logger.error("%s", reason, exc_info=not is_explained)
        self._listener.fail(reason)

    def _take_commands(self, wait: bool) -> bool:
        """Returns whether to go on."""
        commands = self._read_inbox(wait)
        for command in filter(None, commands):
            self.steward.apply(command)
        return None not in commands

    def _read_inbox(self, wait: bool) -> list[Command | None]:
        commands = []
        try:
            while wait or not self._inbox.empty():
                commands.append(self._inbox.get(timeout=_IDLE_TURN_S))
                wait = False
        except queue.Empty:  # a turn with no work tells other ranks that this one is there
            pass
        return commands
