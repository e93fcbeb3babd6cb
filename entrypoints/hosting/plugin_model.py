"""A model that a plugin runs."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.hosting import ModelEntry
from continuo.configs.server_paths import paths_in
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.plugin_jobs import MOST_UNREAD_BYTES, Job
from continuo.engine.orchestrator.plugin_pool import PluginPool
from continuo.engine.plugins.model_sources import PluginSources
from continuo.engine.plugins.registry import find_category
from continuo.engine.threads import in_background
from continuo.entrypoints.hosting.hosted import SHUTTING_DOWN, Hosted
from continuo.managers.control_messages import weight_of
from continuo.managers.plugins import Category, EmbeddingRequest, TextRequest
from continuo.managers.validation import check_for_any_model

logger = logging.getLogger(__name__)


class PluginModel(Hosted):
    def __init__(self, entry: ModelEntry, settings: EngineSettings) -> None:
        super().__init__(entry)
        self._settings = settings
        self._pool: PluginPool | None = None
        self._sources = PluginSources(entry)
        self._pinning = threading.Lock()  # a lazy model's first use waits for its local files
        self._starting = threading.Lock()  # so that no pool begins after `close`

    @property
    def failure(self) -> str | None:
        return self._pool.failure if self._pool else self._start_failure

    @property
    def restarts(self) -> int:
        return self._pool.restarts if self._pool else 0

    def processes(self) -> list[dict[str, Any]]:
        return self._pool.processes() if self._pool else []

    def workers(self) -> list[dict[str, Any]]:
        return self._pool.workers() if self._pool and not self.failure else []

    async def run(self, request: Any) -> AsyncGenerator[Any, None]:
        assert self._pool
        if isinstance(request, TextRequest):
            check_for_any_model(request.params)
        loop, news = asyncio.get_running_loop(), asyncio.Queue[bytes | Exception | None]()

        def tell(item: bytes | Exception | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.put_nowait, item)

        try:
            job = Job(msgspec.msgpack.encode(request), tell)
        except (UnicodeError, OverflowError) as error:
            raise InvalidRequestError(f"the request holds a value that cannot be passed on: {error}") from None
        count = weight = 0
        try:
            self._pool.submit(job)
            while isinstance(item := await news.get(), bytes):
                yield self._replies.decode(item)
                count, weight = count + 1, weight + weight_of(item)
                if weight >= MOST_UNREAD_BYTES // 4:
                    self._pool.mark_read(job, weight)
                    weight = 0
        finally:
            self._pool.cancel(job)
        if isinstance(item, InvalidRequestError) and (paths := paths_in(str(item))):
            logger.warning("%s refused a request, naming these paths: %r", self.name, paths)
        if item:
            raise item
        if isinstance(request, EmbeddingRequest) and count != len(request.texts):
            raise EngineError(f"{self.name} gave {count} vectors for {len(request.texts)} texts")

    def pin_local_files(self) -> None:
        def pin() -> None:
            with self._pinning:
                for stage in ["", *self.entry.stages]:
                    with contextlib.suppress(ValueError, OSError):  # its first use reports that
                        self._sources.pin(stage, may_download=False)

        in_background(pin)

    def close(self) -> None:
        self._give_up(SHUTTING_DOWN)
        if self._pool:
            self._pool.close(SHUTTING_DOWN)
        self._sources.close()

    def _start(self) -> None:
        category = find_category(self.category)
        self._replies = msgspec.msgpack.Decoder(category.reply)
        in_background(lambda: self._start_pool(category))

    def _start_pool(self, category: Category) -> None:
        """Its models come first, which may take a download."""
        seconds = min(self.entry.load_timeout, threading.TIMEOUT_MAX)
        overdue = threading.Timer(seconds, self._give_up, [f"its files did not come in {seconds:g} s (load_timeout)"])
        overdue.daemon = True
        if self._settings.watchdog_timeout:
            overdue.start()
        try:
            with self._pinning:
                pinned = {stage: self._sources.pin(stage) for stage in category.stages or [""]}
            with self._starting:
                if not self._start_failure:
                    self._pool = PluginPool(self.entry, category, self._settings, pinned)
        except Exception as error:
            self._give_up(str(error) if isinstance(error, ValueError) else repr(error))
        finally:
            overdue.cancel()

    def _give_up(self, reason: str) -> None:
        with self._starting:
            self._start_failure = self._start_failure or reason

    def _status(self) -> str:
        return self._pool.status if self._pool else "starting"
