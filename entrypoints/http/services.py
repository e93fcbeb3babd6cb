"""Finds the engine that a request names, and what the protocols keep for it."""

import dataclasses

from fastapi import Request

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.hosting.engine_model import EngineModel
from continuo.entrypoints.hosting.hosted import Hosted
from continuo.entrypoints.http.access import owner_of
from continuo.entrypoints.protocols.response_store import ResponseStore
from continuo.entrypoints.protocols.translation import Service


class Services:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._store = ResponseStore(catalog.settings.response_store_bytes)
        self.in_use: dict[str, Service] = {}

    def find(self, name: str) -> Hosted:
        """For a route that any engine has. With no name it is the first model, which is the default LLM."""
        named = (model for model in self.catalog.models if not name or name in (model.name, *model.aliases))
        return next(named, None) or self.catalog.find("llm", name)

    async def of(self, model: Hosted) -> tuple[AsyncEngine, Service]:
        if not isinstance(model, EngineModel):
            raise InvalidRequestError(f"{model.name} is run by a plugin, which does not have this route", "model")
        await self.catalog.ready(model)
        return self.of_loaded(model)

    def of_loaded(self, model: EngineModel) -> tuple[AsyncEngine, Service]:
        assert model.engine
        if model.name not in self.in_use:
            self.in_use[model.name] = Service(model.engine.client, self._store)
        return model.engine, self.in_use[model.name]

    def store_for(self, request: Request) -> ResponseStore:
        return self._store.seen_by(owner_of(request.scope))

    def for_caller(self, service: Service, request: Request) -> Service:
        """Returns the service with the caller's own stored responses, on the routes that have any."""
        if not request.scope["route"].path.startswith("/v1/responses"):
            return service
        return dataclasses.replace(service, store=self.store_for(request))

    async def named(self, name: str) -> tuple[AsyncEngine, Service]:
        return await self.of(self.find(name))
