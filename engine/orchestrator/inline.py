"""Wires the managers together by direct calls, on one thread of the caller's process."""

import logging
import queue
import threading

import torch

from continuo.configs.model import ModelFiles, TokenizerSpec
from continuo.configs.settings import Settings
from continuo.engine.orchestrator.base import Listener
from continuo.engine.worker.startup import start_worker
from continuo.engine.worker.worker import Worker
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Abort, Submit
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class InlineOrchestrator:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._inbox: queue.SimpleQueue[Submit | Abort | None] = queue.SimpleQueue()  # None stops the thread
        self._thread: threading.Thread | None = None

    def start(
        self, settings: Settings, files: ModelFiles, tokenizer: TokenizerSpec | None, vocabulary: Vocabulary
    ) -> int:
        worker = start_worker(settings, files)
        managers = (worker, DetokenizerManager(vocabulary))
        self._thread = threading.Thread(target=self._run, args=managers, name="continuo-inline", daemon=True)
        self._thread.start()
        return worker.max_model_len

    def send(self, message: Submit | Abort) -> None:
        self._inbox.put(message)

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
            torch.cuda.empty_cache()  # or other processes would never get the GPU's memory back

    def _run(self, worker: Worker, detokenizer: DetokenizerManager) -> None:
        try:
            while self._take_messages(worker):
                if tokens := worker.step():
                    text = detokenizer.process(tokens)
                    if text.overrun:
                        self.send(Abort(text.overrun))
                    self._listener.deliver(text)
        except Exception as error:
            logger.exception("the engine failed")
            self._listener.fail(f"the engine failed: {error!r}")

    def _take_messages(self, worker: Worker) -> bool:
        """Waits for a message only when there is nothing else to do. Returns whether to go on."""
        wait = not worker.has_work
        while wait or not self._inbox.empty():
            if (message := self._inbox.get()) is None:
                return False
            worker.handle(message)
            wait = False
        return True
