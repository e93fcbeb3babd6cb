"""Wires the managers together by direct calls, on one thread of the caller's process."""

import logging
import queue
import threading

import torch

from continuo.configs.model import ModelDescription, ModelFiles
from continuo.configs.settings import Settings
from continuo.engine.orchestrator.base import Command, Listener
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.worker.startup import start_worker
from continuo.engine.worker.worker import Worker
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class InlineOrchestrator:
    is_recovering, restarts = False, 0  # there is no child to restart

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._inbox: queue.SimpleQueue[Command | None] = queue.SimpleQueue()  # None stops the thread
        self._thread: threading.Thread | None = None

    @property
    def num_sequences(self) -> int:
        return len(self._ledger.entries) if self._thread else 0

    def start(self, settings: Settings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary) -> int:
        worker = start_worker(settings, model, files)
        self._ledger = Ledger(vocabulary)
        managers = (worker, DetokenizerManager(vocabulary), self._ledger)
        self._thread = threading.Thread(target=self._run, args=managers, name="continuo-inline", daemon=True)
        self._thread.start()
        return worker.max_model_len

    def send(self, command: Command) -> None:
        self._inbox.put(command)

    def pids(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
            torch.cuda.empty_cache()  # or other processes would never get the GPU's memory back

    def _run(self, worker: Worker, detokenizer: DetokenizerManager, ledger: Ledger) -> None:
        try:
            while self._take_commands(ledger, wait=not (worker.has_work or ledger.waiting)):
                if endings := ledger.take_endings():
                    self._listener.deliver(TextBatch(endings))
                for message in ledger.take_messages(ledger.waiting.values()):
                    worker.handle(message)
                if tokens := worker.step():
                    self._listener.deliver(ledger.record(detokenizer.process(tokens)))
        except Exception as error:
            logger.exception("the engine failed")
            self._listener.fail(f"the engine failed: {error!r}")

    def _take_commands(self, ledger: Ledger, wait: bool) -> bool:
        """Returns whether to go on."""
        while wait or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            ledger.apply(command)
            wait = False
        return True
