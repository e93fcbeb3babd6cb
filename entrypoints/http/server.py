"""Runs the app on uvicorn: while the models load, and until a signal has drained it or every model has failed."""

import asyncio
import gc
import logging
import socket
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from continuo.configs.errors import EngineError
from continuo.configs.logs import configure_logging
from continuo.engine.descriptors import raise_descriptor_limit
from continuo.engine.net import BACKLOG
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.http import access
from continuo.entrypoints.http.app import build_app
from continuo.entrypoints.http.metrics import StatusLine
from continuo.entrypoints.http.request_log import RequestLog

if TYPE_CHECKING:
    from continuo.entrypoints.grpc.server import GrpcServer

logger = logging.getLogger(__name__)

# uvloop accepts one connection from each listener in a turn, and a busy server's turns are long.
_ACCEPTS_AT_ONCE = 32
_KEEP_ALIVE_S = 120  # longer than clients' pools keep a connection, so that they are the ones to close it


class Server(uvicorn.Server):
    """It listens on while it drains, so that /health can say so."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._gate, settings = catalog, catalog.gate, catalog.settings
        self._grace_s, self._deadline = settings.shutdown_timeout, float("inf")
        self._status_lines: dict[str, StatusLine] = {}
        self._announcements: list[str] = []
        self.grpc: GrpcServer | None = None
        self.has_failed = False
        access.check_tls(settings)
        self.app = build_app(catalog)
        uvicorn_level = "warning" if settings.log_level == "info" else settings.log_level
        configure_logging(uvicorn_level, "uvicorn")  # its tracebacks may quote a request
        config = uvicorn.Config(
            RequestLog(self.app),  # outermost, so that every error has an id too
            log_config=None,
            log_level=uvicorn_level,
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

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        settings, (host, port) = self._catalog.settings, sockets[0].getsockname()[:2]
        shown = f"[{host}]" if ":" in host else host
        if settings.grpc_port is not None:
            self.grpc = _grpc_server(self._catalog, shown)
            await self.grpc.start()
            self._announcements.append(f"gRPC is on {shown}:{self.grpc.port}")
        self._announcements.append(f"serving on {'https' if settings.ssl_certfile else 'http'}://{shown}:{port}")
        await super().startup([*sockets, *(sockets[0].dup() for _ in range(_ACCEPTS_AT_ONCE - 1))])

    async def on_tick(self, counter: int) -> bool:
        catalog = self._catalog
        catalog.log_changes()
        for name, engine in catalog.engines.items():
            engine.client.sessions.sweep()
            if name not in self._status_lines:
                interval_s, label = catalog.settings.log_stats_interval, f"{name}: " * catalog.is_listed
                self._status_lines[name] = StatusLine(engine.client.metrics, interval_s, label)
            self._status_lines[name].tick()
        if self.grpc:
            await self.grpc.update_health()
        self.has_failed = all(model.failure for model in catalog.models)
        if self._announcements and not (catalog.is_starting or self.has_failed):
            gc.freeze()
            while self._announcements:
                logger.info("%s", self._announcements.pop(0))
        if is_over := self._gate.is_draining and (not self._has_work() or time.monotonic() >= self._deadline):
            catalog.close()
        return await super().on_tick(counter) or is_over or self.has_failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.gather(super().shutdown(sockets), *([self.grpc.stop()] if self.grpc else []))


def _grpc_server(catalog: Catalog, host: str) -> "GrpcServer":
    try:
        from continuo.entrypoints.grpc.server import GrpcServer
    except ImportError as error:
        raise ValueError(f'--grpc-port needs the extra, from pip install ".[grpc]": {error}') from None
    return GrpcServer(catalog, host)


def serve(catalog: Catalog, listener: socket.socket) -> None:
    raise_descriptor_limit()
    server = Server(catalog)
    access.warn_if_open(catalog.settings, listener.getsockname()[0])
    server.run([listener])
    if server.has_failed:
        raise EngineError("every model has failed" if catalog.is_listed else str(catalog.models[0].failure))
