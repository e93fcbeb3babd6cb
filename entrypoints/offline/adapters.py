"""Loads the adapters that a call's `LoRARequest`s name, and unloads those that have not been used for long."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from continuo.configs.errors import InvalidRequestError
from continuo.engine.client.client import EngineClient

_KEPT = 8  # adapters, or as many as one call uses. A trainer makes a new one at every step


@dataclass(frozen=True)
class LoRARequest:
    """An adapter for a call. It is loaded when first used, and again if `load_inplace` is set or its path is new."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str] = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.lora_int_id, int) or self.lora_int_id < 1:
            raise ValueError(f"lora_int_id must be an integer of at least 1, not {self.lora_int_id!r}")
        if not self.lora_path:
            raise ValueError("lora_path must be the adapter's folder or its Hub name")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id


class RequestedAdapters:
    """The adapters that `LoRARequest`s have loaded into an engine."""

    def __init__(self, client: EngineClient) -> None:
        self._client = client
        self._paths: dict[str, str] = {}  # by the engine's name for each, least recently used first

    def names_for(self, requests: Sequence[LoRARequest | None]) -> list[str | None]:
        """Returns the engine's name for each request's adapter, once the engine has them all."""
        wanted: dict[str, str] = {}
        to_load: dict[str, str] = {}
        for request in filter(None, requests):
            if not isinstance(request, LoRARequest):
                raise InvalidRequestError(f"lora_request must be a LoRARequest, not {type(request).__name__}")
            name = _name_of(request)
            if wanted.setdefault(name, request.path) != request.path:
                raise InvalidRequestError(f"two adapters of one call have the lora_int_id {request.lora_int_id}")
            if request.load_inplace or self._paths.get(name) != request.path:
                to_load[name] = request.path
        kept = [name for name in self._paths if name not in wanted]
        if to_load:
            num_dropped = max(len(kept) + len(wanted) - _KEPT, 0)
            self._client.adapter_loader.change(to_load, kept[:num_dropped], may_replace=True)
            del kept[:num_dropped]
        self._paths = {name: self._paths[name] for name in kept} | wanted
        return [_name_of(request) if request else None for request in requests]


def _name_of(request: LoRARequest) -> str:
    """As in vLLM, the id tells adapters apart, and scripts may give them all one name."""
    return f"LoRARequest {request.lora_int_id}"
