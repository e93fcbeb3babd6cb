"""The caller's side of the three processes: one thread that sends, receives and supervises."""

import contextlib
import logging
import queue
import socket
import threading
import time

import msgspec
import zmq

from continuo.configs.errors import EngineError
from continuo.configs.model import ModelFiles, TokenizerSpec
from continuo.configs.settings import Settings
from continuo.engine.orchestrator.base import Listener
from continuo.engine.orchestrator.children import ROLES, Children
from continuo.engine.orchestrator.links import Failure, Links, LoadModel, LoadTokenizer, Log, Ready
from continuo.managers.messages import Abort, Submit, TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_CHECK_INTERVAL_S = 0.2


class ProcessOrchestrator:
    def __init__(self, listener: Listener) -> None:
        """Starts the children at once, so that they import while the caller reads the checkpoint."""
        self._listener = listener
        self.children = Children()
        self._links = Links(self.children.folder)
        self._requests = self._links.sender("requests")
        self._text = self._links.receiver("text")
        self._control = self._links.receiver("control")
        # ZMQ sockets belong to one thread. Other threads queue their messages and ring this bell.
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._bell, self._bell_push = socket.socketpair()
        self._bell_push.setblocking(False)
        self._closing = False
        self._thread: threading.Thread | None = None
        try:
            self.children.spawn()
        except BaseException:
            self.close()
            raise

    def start(
        self, settings: Settings, files: ModelFiles, tokenizer: TokenizerSpec | None, vocabulary: Vocabulary
    ) -> int:
        self._requests.send(LoadModel(settings, files))
        self._links.sender("tokens").send(LoadTokenizer(tokenizer))
        ready: dict[str, Ready] = {}
        while len(ready) < len(ROLES):
            self._control.socket.poll(int(_CHECK_INTERVAL_S * 1000))
            ready |= {message.role: message for message in self._read_control()}
            self._check_children()
        self._thread = threading.Thread(target=self._run, name="continuo-links", daemon=True)
        self._thread.start()
        return ready["worker"].max_model_len

    def send(self, message: Submit | Abort) -> None:
        self._outbox.put(msgspec.msgpack.encode(message))
        self._ring()

    def close(self) -> None:
        self._closing = True
        self._ring()
        if self._thread is None:
            self._release()
        elif self._thread is not threading.current_thread():
            self._thread.join()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # full, so it is ringing already; or closed
            self._bell_push.send(b"\0")

    def _run(self) -> None:
        try:
            self._pump()
        except Exception as error:
            reason = str(error) if isinstance(error, EngineError) else f"the engine failed: {error!r}"
            logger.error("%s", reason, exc_info=not isinstance(error, EngineError))
            self._listener.fail(reason)
        finally:
            self._release()

    def _pump(self) -> None:
        poller = zmq.Poller()
        for source in (self._text.socket, self._control.socket, self._bell.fileno()):
            poller.register(source, zmq.POLLIN)
        next_check = 0.0
        while not self._closing:
            readable = dict(poller.poll(int(_CHECK_INTERVAL_S * 1000)))
            if self._bell.fileno() in readable:
                self._bell.recv(4096)
            while not self._outbox.empty():
                self._requests.send_encoded(self._outbox.get())
            if self._text.socket in readable:
                batch: TextBatch = self._text.receive()
                if batch.overrun:
                    self._requests.send(Abort(batch.overrun))
                self._listener.deliver(batch)
            if self._control.socket in readable:
                self._read_control()
            if time.monotonic() >= next_check:
                self._check_children()
                next_check = time.monotonic() + _CHECK_INTERVAL_S

    def _read_control(self) -> list[Ready]:
        ready = []
        while self._control.has_message():
            match message := self._control.receive():
                case Ready():
                    ready.append(message)
                case Log():
                    logging.getLogger(message.logger).log(message.level, "%s", message.text)
                case Failure() if message.is_bad_input and self._thread is None:
                    raise ValueError(message.text)
                case Failure():
                    raise EngineError(f"the {message.role} process failed: {message.text}")
        return ready

    def _check_children(self) -> None:
        if death := self.children.first_death():
            self._control.socket.poll(100)  # its own last words explain more than its exit code
            self._read_control()
            raise EngineError(death)

    def _release(self) -> None:
        self._links.close()
        self.children.stop()
        self._bell.close()
        self._bell_push.close()
