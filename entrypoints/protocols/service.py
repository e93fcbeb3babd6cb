"""A model as the protocols serve it: its backend, and the state that they keep between requests."""

import functools
import reprlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from continuo.configs.errors import InvalidRequestError
from continuo.configs.server_settings import ServerSettings
from continuo.engine.client.client import EngineClient
from continuo.engine.client.ray_objects import RayObjectRegistry
from continuo.entrypoints.protocols.backend import Backend
from continuo.entrypoints.protocols.bodies import Json
from continuo.entrypoints.protocols.names import RequestNames, SessionOwners
from continuo.entrypoints.protocols.npy import encoded_array
from continuo.entrypoints.protocols.response_store import ResponseStore


@dataclass(frozen=True)
class Service:
    backend: Backend
    settings: ServerSettings
    store: ResponseStore
    request_names: RequestNames = field(default_factory=RequestNames)
    session_owners: SessionOwners = field(default_factory=SessionOwners)

    @property
    def client(self) -> EngineClient:
        return self.backend.client

    @property
    def model_name(self) -> str:
        return self.backend.model_name

    @property
    def base_names(self) -> tuple[str, ...]:
        """The names that mean the model with no adapter."""
        return (self.model_name, *self.settings.served_names[1:])

    def check_model(self, name: str) -> None:
        """Refuses a name that is neither the model's nor an adapter's. An empty name means the model."""
        known = [*self.base_names, *self.backend.adapters]
        if name and name not in known:
            message = f"the model {reprlib.repr(name)} is not served here; the names are {', '.join(map(repr, known))}"
            raise InvalidRequestError(f"{message} (--served-model-name)", "model", "model_not_found")

    def counted_model(self, name: str, params: Json) -> str:
        """Returns the name of the model or adapter whose template a count of tokens must use."""
        self.check_model(name)
        adapter = params.get("lora")
        if adapter is not None and adapter not in list(self.backend.adapters):
            raise InvalidRequestError("lora (lora_path) must be the name of an adapter in --lora-modules", "lora")
        return adapter or name

    def encoded_experts(self, routed_experts: Any) -> str | Json:
        """Returns an array as a .npy file in base64, or Ray's reference as JSON. Call it off the event loop."""
        if not isinstance(routed_experts, np.ndarray):
            return self._ray_objects.share(routed_experts)
        return encoded_array(routed_experts)

    @functools.cached_property
    def _ray_objects(self) -> RayObjectRegistry:
        return RayObjectRegistry(self.client.settings.ray_address, self.settings.ray_object_timeout)
