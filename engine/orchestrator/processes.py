"""The caller's side of the child processes: one thread that owns the links and runs the supervisor."""

import contextlib
import logging
import queue
import shutil
import threading
import uuid
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from continuo.configs.errors import EngineError
from continuo.configs.model import ModelDescription
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.base import Command, Listener
from continuo.engine.orchestrator.folders import private_folder
from continuo.engine.orchestrator.pump import Pump
from continuo.engine.orchestrator.steward import Steward
from continuo.engine.orchestrator.supervisor import Supervisor
from continuo.managers.control_messages import LoadModel, LoadTokenizer, WorkerState
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class ProcessOrchestrator:
    def __init__(self, settings: EngineSettings, listener: Listener) -> None:
        """Starts the children at once, so that they import while the caller reads the checkpoint."""
        self._listener = listener
        self.folder = private_folder()
        self._settings = settings
        self._supervisor: Supervisor | None = None
        self._pump = Pump()
        self._setup: queue.SimpleQueue[tuple[LoadModel, LoadTokenizer, Vocabulary] | None] = queue.SimpleQueue()
        self._loaded: Future[int] = Future()
        self._spawned = threading.Event()
        self._thread = threading.Thread(target=self._run, name="continuo-links", daemon=True)
        try:
            self._thread.start()
            self._spawned.wait()
        except BaseException:
            self.close()
            raise

    @property
    def is_recovering(self) -> bool:
        return bool(self._supervisor and self._supervisor.is_recovering)

    @property
    def restarts(self) -> int:
        return self._supervisor.restarts if self._supervisor else 0

    @property
    def steward(self) -> Steward:
        assert self._supervisor
        return self._supervisor.steward

    def start(
        self, settings: EngineSettings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary
    ) -> int:
        self._setup.put((LoadModel(settings, model, WorkerState(files)), LoadTokenizer(model.tokenizer), vocabulary))
        return self._loaded.result()

    def send(self, command: Command) -> None:
        self._pump.send(command)

    def new_request_id(self) -> str:
        return uuid.uuid4().hex

    def remove_if_killed(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            (self.folder / f"remove-{folder.name}").symlink_to(folder)

    def processes(self) -> list[dict[str, Any]]:
        found = []
        for crew in self._supervisor.roster.crews.values() if self._supervisor else ():
            for child in filter(lambda child: child.pid, crew.children):
                host = urlsplit(child.hello.inbox).hostname if child.hello else None
                found.append({"role": child.name, "pid": child.pid} | ({"host": host} if host else {}))
        return found

    def workers(self) -> list[dict[str, Any]]:
        return self._supervisor.workers() if self._supervisor and self._supervisor.max_model_len else []

    def close(self, failure: str | None = None) -> None:
        self._pump.stop()
        self._setup.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        failure: Exception = EngineError("the engine is closed")
        try:
            self._supervisor = supervisor = Supervisor(self._settings, self.folder, self._listener)
            supervisor.roster.hire_first()  # here, because Linux ties a child's life to the thread that started it
            self._spawned.set()
            if setup := self._setup.get():
                supervisor.load(*setup)
                self._pump.run(supervisor, lambda: self._note_loaded(supervisor))
        except Exception as error:
            failure = error
            if self._loaded.done():
                reason = str(error) if isinstance(error, EngineError) else f"the engine failed: {error!r}"
                logger.error("%s", reason, exc_info=not isinstance(error, EngineError))
                self._listener.fail(reason)
        finally:
            self._spawned.set()
            if self._supervisor:
                self._supervisor.stop()
            shutil.rmtree(self.folder, ignore_errors=True)
            self._pump.close()
            if not self._loaded.done():
                self._loaded.set_exception(failure)

    def _note_loaded(self, supervisor: Supervisor) -> None:
        if supervisor.max_model_len and not self._loaded.done():
            self._loaded.set_result(supervisor.max_model_len)
