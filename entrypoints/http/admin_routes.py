"""The routes that change the engine, by SGLang's names where it has them. They exist only with --enable-admin."""

import contextlib
import logging
from collections.abc import Awaitable, Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from continuo.configs.derived import Stage
from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.engine.client.admin import update_options
from continuo.entrypoints.async_engine import AsyncEngine, in_own_thread
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.reading import read_body
from continuo.entrypoints.http.services import Services
from continuo.entrypoints.http.uploads import Bucket, Uploads
from continuo.entrypoints.protocols.bodies import AnyBody, Body, openapi_body

logger = logging.getLogger(__name__)


class _Changing(Body, kw_only=True):
    abort_all_requests: bool = False

    @property
    def running(self) -> Any:
        return "abort" if self.abort_all_requests else "drain"


class DiskBody(_Changing, kw_only=True):
    model_path: str
    weight_version: int | str | None = None


class MemoryBody(_Changing, kw_only=True):
    tags: list[str] | None = None


class AddBody(Body, kw_only=True, forbid_unknown_fields=True):  # or a typo would start the wrong kind
    stage: Stage = "worker"


class DrainBody(Body, kw_only=True):
    name: str


def add_admin_routes(app: FastAPI, services: Services) -> None:
    uploads: dict[AsyncEngine, Uploads] = {}
    router = APIRouter(dependencies=[Depends(_refuse_web_pages)])

    async def read(request: Request, kind: type[AnyBody]) -> tuple[AsyncEngine, AnyBody]:
        body = await read_body(request, services.catalog.settings.max_body_bytes, kind)
        return (await services.named(body.model or request.query_params.get("model", "")))[0], body

    @router.post("/update_weights_from_disk", openapi_extra=openapi_body(DiskBody, samples=False))
    async def update_weights_from_disk(request: Request) -> Response:
        engine, body = await read(request, DiskBody)
        update = engine.update_weights_from_disk(
            body.model_path, running=body.running, weight_version=body.weight_version
        )
        return await _reply(engine, update)

    @router.post("/update_weights_from_tensor")
    async def update_weights_from_tensor(request: Request, model: str = "") -> Response:
        with _as_refusals():
            query = msgspec.convert(dict(request.query_params), Bucket, strict=False)
        engine, service = await services.named(model)
        upload = await uploads.setdefault(engine, Uploads(service.client)).receive(request, query)
        if upload.num_missing:
            return json_response({"success": True, "missing_buckets": upload.num_missing}, 202)
        options = update_options("abort" if upload.aborts else "drain", upload.weight_version)
        return await _reply(engine, in_own_thread(lambda: service.client.admin.change(staged=upload.staged, **options)))

    @router.post("/release_memory_occupation", openapi_extra=openapi_body(MemoryBody, samples=False))
    async def release_memory_occupation(request: Request) -> Response:
        engine, body = await read(request, MemoryBody)
        return await _reply(engine, engine.sleep(body.tags or None, running=body.running))

    @router.post("/resume_memory_occupation", openapi_extra=openapi_body(MemoryBody, samples=False))
    async def resume_memory_occupation(request: Request) -> Response:
        engine, body = await read(request, MemoryBody)
        return await _reply(engine, engine.wake(body.tags or None))

    @router.post("/flush_cache")
    @router.get("/flush_cache", include_in_schema=False)
    async def flush_cache(request: Request) -> Response:
        engine, _ = await read(request, Body)
        return await _reply(engine, engine.flush_cache())

    @router.post("/add_worker", openapi_extra=openapi_body(AddBody, samples=False))
    async def add_worker(request: Request) -> Response:
        engine, body = await read(request, AddBody)
        with _as_refusals():
            name = await in_own_thread(engine.client.admin.add_worker, body.stage)
        return json_response({"success": True, "name": name})

    @router.post("/drain_worker", openapi_extra=openapi_body(DrainBody, samples=False))
    async def drain_worker(request: Request) -> Response:
        engine, body = await read(request, DrainBody)
        return json_response(
            {"success": True, "name": await in_own_thread(engine.client.admin.drain_worker, body.name)}
        )

    app.include_router(router)


async def _refuse_web_pages(request: Request) -> None:
    """A page on any site can make a browser send a form to loopback."""
    if request.headers.get("sec-fetch-site", "none") != "none" or "origin" in request.headers:
        raise HTTPException(403, "a web page cannot call the routes that change the engine")


async def _reply(engine: AsyncEngine, change: Awaitable[object]) -> Response:
    with _as_refusals():
        try:
            await change
        except (ValueError, EngineError) as error:
            logger.warning("a change to the engine failed: %r", str(error))  # the client is told no paths
            raise
    return json_response({"success": True, "weight_version": engine.weight_version})


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequestError(str(error)) from None
