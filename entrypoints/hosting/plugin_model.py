"""A model that a plugin runs."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Any

import msgspec

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.hosting import ModelEntry
from continuo.configs.settings import Settings
from continuo.engine.orchestrator.links import weight_of
from continuo.engine.orchestrator.plugin_jobs import MOST_UNREAD_BYTES, Job
from continuo.engine.orchestrator.plugin_pool import PluginPool
from continuo.engine.plugins.registry import find_category
from continuo.entrypoints.hosting.hosted import SHUTTING_DOWN, Hosted
from continuo.managers.plugins import EmbeddingRequest, TextRequest
from continuo.managers.validation import check_for_any_model


class PluginModel(Hosted):
    def __init__(self, entry: ModelEntry, settings: Settings) -> None:
        super().__init__(entry)
        self._settings = settings
        self._pool: PluginPool | None = None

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
        if item:
            raise item
        if isinstance(request, EmbeddingRequest) and count != len(request.texts):
            raise EngineError(f"{self.name} gave {count} vectors for {len(request.texts)} texts")

    def close(self) -> None:
        if self._pool:
            self._pool.close(SHUTTING_DOWN)

    def _start(self) -> None:
        category = find_category(self.category)
        self._replies = msgspec.msgpack.Decoder(category.reply)
        self._pool = PluginPool(self.entry, category, self._settings)

    def _status(self) -> str:
        return self._pool.status if self._pool else "starting"
