"""A model that the engine runs."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from continuo.configs.derived import adapter_paths
from continuo.configs.hosting import ModelEntry
from continuo.configs.limits import MOST_UNREAD
from continuo.configs.settings import EngineSettings, checked_settings, load_settings
from continuo.engine.checkpoint.sources import Sources
from continuo.engine.threads import in_background
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.hosting.hosted import SHUTTING_DOWN, Hosted
from continuo.managers.plugins import EmbeddingRequest, TextDelta, TextRequest, Vector


class EngineModel(Hosted):
    def __init__(self, entry: ModelEntry, build: Callable[[], AsyncEngine]) -> None:
        """`build` returns an engine that may still be loading."""
        super().__init__(entry)
        self._build = build
        self.engine: AsyncEngine | None = None
        self._adapters: Sequence[str] = ()
        self._sources: Sources | None = None

    @classmethod
    def listed(cls, entry: ModelEntry, shared: dict[str, Any]) -> "EngineModel":
        def settings() -> EngineSettings:
            if entry.workers > 1 or entry.stages:
                raise ValueError("an engine takes data-parallel-size and its like as parameters, not workers or stages")
            own = {"runner": "pooling" if entry.category == "embedding" else "generate"} | checked_settings(
                entry.parameters
            )
            return load_settings(shared | own | {"served_model_name": entry.name})

        model: EngineModel = cls(entry, lambda: AsyncEngine._in_background(settings(), model._sources))
        with contextlib.suppress(ValueError):  # that is reported when it starts
            model._adapters = list(adapter_paths(settings()))
            model._sources = Sources(settings())
        return model

    @classmethod
    def sole(cls, engine: AsyncEngine) -> "EngineModel":
        """Its category is known only once it has loaded."""
        settings = engine.client.settings
        model = cls(ModelEntry(name=settings.served_model_name or settings.model, category=""), lambda: engine)
        model._adapters = engine.client.adapters
        return model

    @property
    def category(self) -> str:
        shape = getattr(self.engine.client, "shape", None) if self.engine else None
        return self.entry.category or ("embedding" if shape and shape.pooling else "llm")

    @property
    def aliases(self) -> Sequence[str]:
        return self._adapters

    @property
    def failure(self) -> str | None:
        return self.engine.client.failure if self.engine else self._start_failure

    @property
    def restarts(self) -> int:
        return self.engine.client.restarts if self.engine else 0

    def processes(self) -> list[dict[str, Any]]:
        return self.engine.client.processes() if self.engine else []

    def workers(self) -> list[dict[str, Any]]:
        return self.engine.client.workers() if self.engine else []

    async def run(self, request: TextRequest | EmbeddingRequest) -> AsyncGenerator[TextDelta | Vector, None]:
        assert self.engine
        if isinstance(request, EmbeddingRequest):
            for own in await self.engine.embed(request.texts, dimensions=request.dimensions, use_tqdm=False):
                yield Vector(own.embedding, len(own.prompt_token_ids))
            return
        stream = self.engine.stream(request.messages or request.prompt or "", request.params)
        try:
            await stream._start()
            stream._call.bound_unread(MOST_UNREAD)
            async for delta in stream:
                prompt_tokens = stream._call.collector.num_prompt_tokens if delta.finish_reason else 0
                yield TextDelta(delta.text, delta.token_ids, delta.finish_reason, prompt_tokens, delta.reasoning)
        finally:
            stream.abort()

    def pin_local_files(self) -> None:
        if self._sources:
            in_background(self._sources.pin_local)

    def close(self) -> None:
        if self.engine:
            self.engine.client.outputs.fail(SHUTTING_DOWN)
            self.engine.client.close()
        if self._sources:
            self._sources.close()

    def _start(self) -> None:
        self.engine = self._build()

    def _status(self) -> str:
        return self.engine.client.status if self.engine else "starting"
