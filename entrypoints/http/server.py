"""Runs the app on uvicorn: while the model loads, and until a signal has drained it or the engine has failed."""

import gc
import logging
import socket
import time
from concurrent.futures import Future
from types import FrameType

import uvicorn

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator.ports import BACKLOG, allow_many_connections
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.http import access
from continuo.entrypoints.http.app import build_app
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.metrics import StatusLine
from continuo.entrypoints.http.request_log import RequestLog

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 120  # longer than clients' pools keep a connection, so that they are the ones to close it
_SHUTTING_DOWN = "the server shut down before this request finished"


class Server(uvicorn.Server):
    """It listens on while it drains, so that /health can say so."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._router, settings = engine._client.router, engine._client.settings
        self._gate, self._grace_s = Gate(engine._client), settings.shutdown_timeout
        self._sessions, self._deadline = engine._client.sessions, float("inf")
        access.check_tls(settings)
        self.app = build_app(engine, self._gate)
        self._status_line = StatusLine(self._router.meter, settings.log_stats_interval)
        config = uvicorn.Config(
            RequestLog(self.app),  # outermost, so that every error has an id too
            log_level="warning" if settings.log_level == "info" else settings.log_level,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=2,  # for clients to read their last bytes
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            lifespan="off",
            ws="none",
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._gate.is_draining:
            self._deadline, self.config.timeout_graceful_shutdown = 0, 0.2  # type: ignore[assignment]
        else:
            self._gate.is_draining, self._deadline = True, time.monotonic() + self._grace_s
            logger.info("draining for up to %g s; a second signal stops at once", self._grace_s)

    def _has_work(self) -> bool:
        unsent = (connection.transport.get_write_buffer_size() for connection in self.server_state.connections)
        return self._gate.open_sequences > 0 or any(unsent)

    async def on_tick(self, counter: int) -> bool:
        self._status_line.tick()
        self._sessions.sweep()
        if self._gate.is_draining and (not self._has_work() or time.monotonic() >= self._deadline):
            self._router.fail(_SHUTTING_DOWN)
        return await super().on_tick(counter) or self._router.failure is not None


def serve(engine: AsyncEngine, listener: socket.socket, loading: Future[None]) -> None:
    allow_many_connections()
    server, settings = Server(engine), engine._client.settings
    host, port = listener.getsockname()[:2]
    access.warn_if_open(settings, host)

    def announce(loaded: Future[None]) -> None:
        if not loaded.exception():
            gc.freeze()
            scheme = "https" if settings.ssl_certfile else "http"
            logger.info("serving on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)

    loading.add_done_callback(announce)
    server.run([listener])
    if (failure := engine._client.router.failure) not in (None, _SHUTTING_DOWN):
        raise EngineError(failure)
