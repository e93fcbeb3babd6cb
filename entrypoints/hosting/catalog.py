"""All of a server's models, behind one gate."""

import asyncio
import contextlib
import logging
import re
import reprlib
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from msgspec.structs import replace

from continuo.configs.errors import InvalidRequestError
from continuo.configs.hosting import Hosting
from continuo.configs.logs import configure_logging
from continuo.configs.settings import EngineSettings
from continuo.engine.plugins.registry import ENGINE, plugin_name
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.hosting.engine_model import EngineModel
from continuo.entrypoints.hosting.gate import Gate
from continuo.entrypoints.hosting.hosted import Hosted
from continuo.managers.plugins import DiffusionRequest, SpeechRequest, TextRequest

logger = logging.getLogger(__name__)

_STOCK_NAMES = {  # OpenAI's, which mean a category's default
    "llm": re.compile(r"(chat)?gpt-\d[\w.-]*|o\d[\w.-]*"),
    "embedding": re.compile(r"text-embedding-[\w-]+"),
    "asr": re.compile(r"whisper-1|gpt-[\w.-]*transcribe[\w-]*"),
    "tts": re.compile(r"tts-1[\w-]*|gpt-[\w.-]*tts[\w-]*"),
    "diffusion": re.compile(r"dall-e-\d|gpt-image-[\w.-]+|sora-[\w.-]+"),
}
_STOCK_VOICES = re.compile("|alloy|ash|ballad|cedar|coral|echo|fable|marin|nova|onyx|sage|shimmer|verse")
USABLE = ("ok", "idle")


class Catalog:
    def __init__(self, settings: EngineSettings, models: Sequence[Hosted], is_listed: bool) -> None:
        """Without `is_listed` there is one model, which came with no config of models and takes every request."""
        self.settings, self.gate, self.is_listed = settings, Gate(settings), is_listed
        self.models = sorted(models, key=lambda model: model.category != "llm")
        self._reported: dict[str, str] = {}
        for model in self.models:
            if model.entry.lazy:
                model.pin_local_files()
            else:
                model.start()

    @classmethod
    def listed(cls, hosting: Hosting) -> "Catalog":
        from continuo.entrypoints.hosting.plugin_model import PluginModel

        configure_logging(hosting.settings.log_level)
        models = [
            EngineModel.listed(entry, hosting.shared)
            if plugin_name(entry) == ENGINE and entry.category in ("llm", "embedding")
            else PluginModel(entry, hosting.settings)
            for entry in hosting.entries
        ]
        return cls(hosting.settings, models, is_listed=True)

    @classmethod
    def around(cls, engine: AsyncEngine) -> "Catalog":
        return cls(engine.client.settings, [EngineModel.sole(engine)], is_listed=False)

    @property
    def engines(self) -> dict[str, AsyncEngine]:
        """Those that have been started."""
        return {own.name: own.engine for own in self.models if isinstance(own, EngineModel) and own.engine}

    @property
    def is_starting(self) -> bool:
        return any(model.status == "starting" and not model.entry.lazy for model in self.models)

    @property
    def status(self) -> str:
        statuses = [model.status for model in self.models]
        if self.gate.is_draining or self.is_starting:
            return "draining" if self.gate.is_draining else "starting"
        troubles = [status for status in statuses if status not in (*USABLE, "starting")]
        if len(troubles) < len(statuses):
            return "degraded" if troubles else "ok"
        return min(troubles, key=lambda status: status == "failed")

    def find(self, category: str, name: str, unlike: str = "") -> Hosted:
        """`unlike` names a plugin that cannot do this work, and so is not the default for it."""
        fitting = [model for model in self.models if model.category == category]
        if not self.is_listed and category in ("llm", "embedding"):
            fitting = self.models  # its engine explains what it cannot do
        if named := next((model for model in fitting if name in (model.name, *model.aliases)), None):
            return named
        stock = _STOCK_NAMES.get(category) if self.is_listed else None
        if fitting and (not name or (stock and stock.fullmatch(name))):
            return min(fitting, key=lambda model: plugin_name(model.entry) == unlike)
        names = ", ".join(repr(own) for model in fitting for own in (model.name, *model.aliases))
        known = f"the names are {names}" + " (--served-model-name)" * (not self.is_listed)
        message = (
            f"the model {reprlib.repr(name)} is not served here; {known}"
            if fitting
            else f"no {category} model is served here"
        )
        raise InvalidRequestError(message, "model", "model_not_found")

    async def ready(self, *models: Hosted) -> None:
        """A request that waits for them to load holds a place in the queue."""
        refuse = self.gate.refuse_if_draining
        refuse()
        if any(model.has_yet_to_load for model in models):
            with self.gate.admit(1):
                await asyncio.gather(*(model.wait_until_loaded(refuse) for model in models))
            refuse()
        for model in models:
            model.refuse_if_failed()

    async def run(self, category: str, model: str, request: Any) -> AsyncGenerator[Any, None]:
        """A call that is admitted on its own."""
        with self.gate.admit(1):
            async with contextlib.aclosing(self.run_admitted(category, model, request)) as replies:
                async for reply in replies:
                    yield reply

    async def run_admitted(self, category: str, name: str, request: Any) -> AsyncGenerator[Any, None]:
        model = self.model_for(category, name, request)
        if isinstance(request, TextRequest) and name in model.aliases:
            request = replace(request, params=request.params | {"lora": name})
        if isinstance(request, SpeechRequest) and (
            request.voice == model.name or _STOCK_VOICES.fullmatch(request.voice or "")
        ):
            request = replace(request, voice=None)
        await model.wait_until_loaded()
        if isinstance(request, TextRequest) and not (request.messages or request.prompt):
            raise InvalidRequestError("the request has neither a prompt nor messages", "prompt")
        async with contextlib.aclosing(model.run(request)) as replies:
            async for reply in replies:
                if category != "asr" or reply.text:  # a segment with no text only tells the pool of progress
                    yield reply

    def model_for(self, category: str, name: str, request: Any) -> Hosted:
        if isinstance(request, DiffusionRequest):
            return self.find(category, name, unlike="wan" if request.frames is None else "stable-diffusion")
        model = self.find(category, name)
        if isinstance(request, SpeechRequest) and name != model.name:  # then a voice may be another model's name
            return next((own for own in self.models if (own.category, own.name) == (category, request.voice)), model)
        return model

    def log_changes(self) -> None:
        for model in self.models if self.is_listed else ():
            before, now = self._reported.get(model.name), model.status
            if now == "failed" and before != now:
                logger.error("the %s model %s has failed: %s", model.category, model.name, model.failure)
            elif now == "ok" and before in (None, "idle", "starting"):
                logger.info("the %s model %s is ready", model.category, model.name)
            self._reported[model.name] = now

    def close(self) -> None:
        for model in self.models:
            model.close()
