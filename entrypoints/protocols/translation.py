"""What a protocol gives the server and the batch runner, and what they give it."""

import abc
import base64
import functools
import io
import reprlib
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec
import numpy as np

from continuo.configs.errors import InvalidRequestError
from continuo.engine.call import Call
from continuo.engine.client import EngineClient
from continuo.engine.orchestrator.ray_shelf import RayShelf
from continuo.entrypoints.protocols.bodies import Body, Json
from continuo.entrypoints.protocols.errors import openai_error
from continuo.entrypoints.protocols.response_store import ResponseStore
from continuo.managers.collector import OutputCollector
from continuo.managers.outputs import Delta


@dataclass(frozen=True)
class Service:
    client: EngineClient
    store: ResponseStore
    # The prompts that clients have named, for /abort_request. Each name has a call, and indices of its prompts.
    named: dict[str, tuple[Call, list[int]]] = field(default_factory=dict)

    @functools.cached_property
    def _shelf(self) -> RayShelf:
        return RayShelf(self.client.settings.ray_address, self.client.settings.ray_object_timeout)

    def encoded_experts(self, routed_experts: Any) -> str | Json:
        """It is slow, so call it off the event loop."""
        if not isinstance(routed_experts, np.ndarray):
            return self._shelf.share(routed_experts)
        np.save(file := io.BytesIO(), routed_experts, allow_pickle=False)
        return base64.b64encode(file.getbuffer()).decode()

    @property
    def model_name(self) -> str:
        return self.client.settings.served_model_name or self.client.settings.model

    def check_model(self, asked: str) -> None:
        if asked not in ("", self.model_name, *self.client.adapters):
            served = ", ".join(map(repr, [self.model_name, *self.client.adapters]))
            message = f"the model {reprlib.repr(asked)} is not served here; the names are {served}"
            raise InvalidRequestError(f"{message} (--served-model-name)", "model", "model_not_found")


class Translation(abc.ABC):
    """One request. After `begin`, a stream is `opening`, `events` and `closing`; or else `absorb`, then `whole`."""

    body_type: ClassVar[type[Body]]
    stream_end: ClassVar[bytes] = b""
    prompts: list[Any]
    params: Json
    session_id: str | None = None

    def __init__(self, body: Body, service: Service) -> None:
        service.check_model(body.model)
        self.streams, self._model_name = body.stream, body.model or service.model_name
        self.adapter: Json = {"lora": body.model} if body.model in service.client.adapters else {}
        self._service, self._created = service, int(time.time())

    def params_for_each(self) -> list[Json]:
        return [self.params | self.adapter] * len(self.prompts)

    def claim(self, call: Call) -> None:  # noqa: B027
        """Called before anything can be refused, and followed by `release` whatever happens."""

    def release(self) -> None:  # noqa: B027
        pass

    def begin(self, request_id: str, collector: OutputCollector) -> None:
        self._request_id, self._collector = request_id, collector

    def absorb(self, deltas: list[Delta]) -> None:  # noqa: B027
        """The collector adds deltas up already, so most protocols need not."""

    @abc.abstractmethod
    def whole(self) -> Json: ...

    def opening(self) -> list[Json]:
        return []

    def events(self, deltas: list[Delta]) -> list[Json]:
        return []

    def closing(self) -> list[Json]:
        return []

    def failure(self, error: Exception) -> list[Json]:
        """What ends a stream in place of `closing`."""
        return [openai_error(error)[1]]

    def frame(self, event: Json) -> bytes:
        return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
