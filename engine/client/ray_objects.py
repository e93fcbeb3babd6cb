"""Hands Ray objects to HTTP clients. A reference has no form but a pickle, so an actor holds each under a key."""

import asyncio
import threading
import uuid
from typing import Any

from continuo.engine.ray_cluster import joined_ray

_NAMESPACE = "continuo"


def _keeper_class() -> type:
    # Defined in a function, so that Ray sends its code and the actor's machine needs no Continuo.
    class Keeper:
        def __init__(self, seconds: float) -> None:
            self._seconds = seconds
            self._references: dict[str, Any] = {}

        async def keep(self, key: str, boxed: list[Any]) -> None:
            self._references[key] = boxed[0]
            asyncio.get_running_loop().call_later(self._seconds, self._references.pop, key, None)

        async def get(self, key: str) -> Any:
            if key not in self._references:
                raise KeyError(f"{key} is unknown, or was freed, or is older than {self._seconds:g} s")
            return await self._references[key]

        async def free(self, key: str) -> None:
            self._references.pop(key, None)

    return Keeper


class RayObjectRegistry:
    """Keeps Ray objects for `seconds` each, in an actor that starts with the first one and ends with this process."""

    def __init__(self, address: str | None, seconds: float) -> None:
        self._address = address
        self._seconds = seconds
        self._name = f"objects-{uuid.uuid4().hex}"
        self._keeper: Any = None
        self._starting = threading.Lock()

    def share(self, reference: Any) -> dict[str, str]:
        """Stores a reference, and returns what a client needs to fetch its object. It blocks."""
        ray = joined_ray(self._address)
        key = uuid.uuid4().hex
        with self._starting:
            if self._keeper is None:
                options = {"name": self._name, "namespace": _NAMESPACE, "max_restarts": -1, "max_task_retries": 3}
                self._keeper = ray.remote(_keeper_class()).options(num_cpus=0, **options).remote(self._seconds)
        ray.get(self._keeper.keep.remote(key, [reference]))  # in a list, or Ray would send the array itself
        return {"actor": self._name, "namespace": _NAMESPACE, "key": key}
