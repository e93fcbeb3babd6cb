"""The routes that change the engine, by SGLang's names where it has them. They exist only with --enable-admin."""

import contextlib
from collections.abc import Awaitable, Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from continuo.configs.derived import Stage
from continuo.configs.errors import InvalidRequestError
from continuo.engine.control import update_options
from continuo.entrypoints.async_engine import AsyncEngine, in_own_thread
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.reading import read_body
from continuo.entrypoints.http.uploads import Bucket, Uploads
from continuo.entrypoints.protocols.bodies import Body, openapi_body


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


class AddBody(Body, kw_only=True):
    stage: Stage = "worker"


class DrainBody(Body, kw_only=True):
    name: str


def add_admin_routes(app: FastAPI, engine: AsyncEngine, gate: Gate) -> None:
    settings, control, uploads = engine._client.settings, engine._client.control, Uploads(engine._client)

    async def admit(request: Request) -> None:
        # A page on any site can make a browser send a form to loopback.
        if request.headers.get("sec-fetch-site", "none") != "none" or "origin" in request.headers:
            raise HTTPException(403, "a web page cannot call the routes that change the engine")
        await gate.wait_until_loaded()

    async def reply(change: Awaitable[object]) -> Response:
        with _as_refusals():
            await change
        return json_response({"success": True, "weight_version": engine.weight_version})

    router = APIRouter(dependencies=[Depends(admit)])

    @router.post("/update_weights_from_disk", openapi_extra=openapi_body(DiskBody, samples=False))
    async def update_weights_from_disk(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, DiskBody)
        options = {"running": body.running, "weight_version": body.weight_version}
        return await reply(engine.update_weights_from_disk(body.model_path, **options))

    @router.post("/update_weights_from_tensor")
    async def update_weights_from_tensor(request: Request) -> Response:
        with _as_refusals():
            query = msgspec.convert(dict(request.query_params), Bucket, strict=False)
        upload = await uploads.receive(request, query)
        if upload.num_missing:
            return json_response({"success": True, "missing_buckets": upload.num_missing}, 202)
        options = update_options("abort" if upload.aborts else "drain", upload.weight_version)
        return await reply(in_own_thread(lambda: control.change(staged=upload.staged, **options)))

    @router.post("/release_memory_occupation", openapi_extra=openapi_body(MemoryBody, samples=False))
    async def release_memory_occupation(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, MemoryBody)
        return await reply(engine.sleep(body.tags or None, running=body.running))

    @router.post("/resume_memory_occupation", openapi_extra=openapi_body(MemoryBody, samples=False))
    async def resume_memory_occupation(request: Request) -> Response:
        return await reply(engine.wake((await read_body(request, settings.max_body_bytes, MemoryBody)).tags or None))

    @router.post("/flush_cache")
    @router.get("/flush_cache", include_in_schema=False)
    async def flush_cache() -> Response:
        return await reply(engine.flush_cache())

    @router.post("/add_worker", openapi_extra=openapi_body(AddBody, samples=False))
    async def add_worker(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, AddBody)
        with _as_refusals():
            return json_response({"success": True, "name": await in_own_thread(control.add_worker, body.stage)})

    @router.post("/drain_worker", openapi_extra=openapi_body(DrainBody, samples=False))
    async def drain_worker(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, DrainBody)
        return json_response({"success": True, "name": await in_own_thread(control.drain_worker, body.name)})

    app.include_router(router)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequestError(str(error)) from None
