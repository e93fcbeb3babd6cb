"""Runs the app on uvicorn, until a signal comes or the engine fails."""

import asyncio
import contextlib
import gc
import logging
import resource
import socket

import uvicorn

from continuo.configs.errors import EngineError
from continuo.engine.orchestrator.ports import BACKLOG
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.http.app import build_app

logger = logging.getLogger(__name__)

_KEEP_ALIVE_S = 120  # longer than clients' pools keep a connection, so that they are the ones to close it
_GRACE_S = 10.0
_SHUTTING_DOWN = "the server shut down before this request finished"


class Server(uvicorn.Server):
    def __init__(self, engine: AsyncEngine) -> None:
        self._router = engine._client.router
        level = engine._client.settings.log_level
        config = uvicorn.Config(
            build_app(engine),
            log_level="warning" if level == "info" else level,
            access_log=level == "debug",
            backlog=BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=int(_GRACE_S) + 2,  # only for clients that do not read their error
            lifespan="off",
            ws="none",
        )
        super().__init__(config)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._router.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        deadline = asyncio.get_running_loop().call_later(_GRACE_S, self._router.fail, _SHUTTING_DOWN)
        await super().shutdown(sockets)
        deadline.cancel()


def serve(engine: AsyncEngine, listener: socket.socket) -> None:
    with contextlib.suppress(ValueError, OSError):  # the usual soft limit of 1,024 files is too few connections
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    server = Server(engine)
    gc.freeze()
    host, port = listener.getsockname()[:2]
    logger.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
    if (failure := engine._client.router.failure) not in (None, _SHUTTING_DOWN):
        raise EngineError(failure)
