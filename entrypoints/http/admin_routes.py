"""The routes that change the engine, by SGLang's names. They exist only with --enable-admin."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from continuo.configs.errors import InvalidRequestError
from continuo.engine.control import update_options
from continuo.engine.orchestrator.staging import Staged
from continuo.entrypoints.async_engine import AsyncEngine, in_own_thread
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.reading import read_body
from continuo.entrypoints.protocols.bodies import Body, openapi_body

_BYTES_FOR_A_PARAMETER = 12  # float32, with room for a tied head and for what the count leaves out
_SLACK_BYTES = 64 << 20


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


class _TensorQuery(_Changing, kw_only=True):
    weight_version: str | None = None
    update_id: str = ""
    bucket: Annotated[int, msgspec.Meta(ge=0)] = 0
    buckets: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclass
class _Upload:
    query: _TensorQuery
    staged: Staged
    paths: dict[int, Path] = field(default_factory=dict)  # by bucket


class _Uploads:
    """Gathers an update's buckets. One update is open at a time, and the next discards one that was left unfinished."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._client, self._turn = engine._client, asyncio.Lock()
        self._open: _Upload | None = None

    async def receive(self, request: Request, query: _TensorQuery) -> tuple[Staged, int]:
        """Returns the update, and how many of its buckets are still to come."""
        async with self._turn:
            upload, self._open = self._open, None
            if upload and (upload.query.update_id, upload.query.buckets) != (query.update_id, query.buckets):
                upload.staged.discard()
                upload = None
            with self._client.control.staging(upload.staged if upload else None) as staged:
                upload = upload or _Upload(query, staged)
                if query.bucket not in upload.paths:
                    upload.paths[query.bucket] = staged.new_bucket()
                await self._write(request, upload.paths[query.bucket])
            self._open = upload if len(upload.paths) < query.buckets else None
            return staged, query.buckets - len(upload.paths)

    async def _write(self, request: Request, path: Path) -> None:
        room = _BYTES_FOR_A_PARAMETER * self._client.shape.num_parameters + _SLACK_BYTES
        with path.open("wb") as file:
            async for chunk in request.stream():
                if (room := room - len(chunk)) < 0:
                    raise HTTPException(413, "the body is far larger than this model's weights")
                await asyncio.to_thread(file.write, chunk)
        with path.open("rb") as file:
            if file.read(9)[8:] != b"{":
                raise InvalidRequestError("the body must be a safetensors file; JSON and pickles are never read")


def add_admin_routes(app: FastAPI, engine: AsyncEngine, gate: Gate) -> None:
    settings, uploads = engine._client.settings, _Uploads(engine)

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
            query = msgspec.convert(dict(request.query_params), _TensorQuery, strict=False)
        if query.bucket >= query.buckets or (query.buckets > 1 and not query.update_id):
            raise InvalidRequestError("bucket must be below buckets, and several need an update_id", "bucket")
        options = update_options(query.running, query.weight_version)
        staged, missing = await uploads.receive(request, query)
        if missing:
            return json_response({"success": True, "missing_buckets": missing}, 202)
        return await reply(in_own_thread(lambda: engine._client.control.change(staged=staged, **options)))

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

    app.include_router(router)


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except InvalidRequestError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        raise InvalidRequestError(str(error)) from None
