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
from continuo.engine.client.client import EngineClient
from continuo.engine.client.ray_objects import RayObjectRegistry
from continuo.engine.client.request_handle import RequestHandle
from continuo.entrypoints.protocols.bodies import Body, Json
from continuo.entrypoints.protocols.errors import openai_error
from continuo.entrypoints.protocols.names import RequestNames, SessionOwners
from continuo.entrypoints.protocols.response_store import ResponseStore
from continuo.managers.collector import OutputCollector
from continuo.managers.outputs import Delta
from continuo.managers.sampling_params import set_once
from continuo.managers.validation import well_formed

_LONGEST_RID = 256


@dataclass(frozen=True)
class Service:
    client: EngineClient
    store: ResponseStore
    request_names: RequestNames = field(default_factory=RequestNames)
    session_owners: SessionOwners = field(default_factory=SessionOwners)

    @functools.cached_property
    def _shelf(self) -> RayObjectRegistry:
        return RayObjectRegistry(self.client.settings.ray_address, self.client.settings.ray_object_timeout)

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

    def counted_model(self, asked: str, params: Json) -> str:
        """The model or adapter whose template a count must use."""
        self.check_model(asked)
        if (adapter := params.get("lora")) is not None and adapter not in list(self.client.adapters):
            raise InvalidRequestError("lora (lora_path) must be the name of an adapter in --lora-modules", "lora")
        return adapter or asked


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
        self._rids: list[str] = []
        self._claimed: list[str] = []

    def params_for_each(self) -> list[Json]:
        return [self._with_adapter(self.params)] * len(self.prompts)

    def check_session(self, owner: bytes) -> None:
        if self.session_id is not None:
            self._service.session_owners.check(owner, self.session_id)

    def claim(self, owner: bytes, call: RequestHandle) -> None:
        """Called before anything can be refused, and followed by `release` whatever happens."""
        self._claimed = self._service.request_names.claim(owner, call, self._rids)

    def release(self, owner: bytes) -> None:
        self._service.request_names.release(owner, self._claimed)
        self._claimed = []

    def _name_prompts(self, rid: str | list[str] | None) -> None:
        """Takes the client's name for all the prompts, or for each, by which /abort_request finds them."""
        count = len(self.prompts)
        self._rids = list(map(well_formed, [rid] * count if rid and isinstance(rid, str) else rid or ()))
        if len(self._rids) not in (0, count):
            raise InvalidRequestError(f"there are {count} prompts, and rid has {len(self._rids)} entries", "rid")
        if any(not 0 < len(name) <= _LONGEST_RID for name in self._rids):
            raise InvalidRequestError(f"a rid must have from 1 to {_LONGEST_RID} characters", "rid")

    def _with_adapter(self, params: Json) -> Json:
        merged = dict(params)
        set_once(merged, "lora", self.adapter.get("lora"), "model")
        return merged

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
