"""Gathers an update's buckets, each the body of one request. One update is open at a time."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import Request
from starlette.exceptions import HTTPException

from continuo.configs.errors import InvalidRequestError
from continuo.engine.client.client import EngineClient
from continuo.engine.weights.staging import Staged

_BYTES_FOR_A_PARAMETER = 12  # float32, with room for a tied head and for what the count leaves out
_SLACK_BYTES = 64 << 20
STALL_S, PAUSE_S = 30.0, 600.0  # inside a bucket, and between two
_REMEMBERED = 1024
_Name = Annotated[str, msgspec.Meta(max_length=256)]


class Bucket(msgspec.Struct, kw_only=True):
    """A request's query."""

    abort_all_requests: bool = False
    weight_version: _Name | None = None
    update_id: _Name = ""
    bucket: Annotated[int, msgspec.Meta(ge=0)] = 0
    buckets: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclass
class Upload:
    id: str
    size: int
    staged: Staged
    paths: dict[int, Path] = field(default_factory=dict)  # by bucket
    aborts: bool = False  # this and the next may come with any bucket
    weight_version: str | None = None

    @property
    def num_missing(self) -> int:
        return self.size - len(self.paths)


class Uploads:
    def __init__(self, client: EngineClient) -> None:
        self._client, self._turn = client, asyncio.Lock()
        self._open: Upload | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._discarded: list[str] = []

    async def receive(self, request: Request, query: Bucket) -> Upload:
        if query.bucket >= query.buckets or (query.buckets > 1 and not query.update_id):
            raise InvalidRequestError("bucket must be below buckets, and several need an update_id", "bucket")
        async with self._turn:
            if query.update_id in self._discarded:
                raise HTTPException(
                    409, "that update was discarded unfinished; send all of it again, with a new update_id"
                )
            if self._open and self._open.id == query.update_id and self._open.size != query.buckets:
                raise InvalidRequestError(f"that update has {self._open.size} buckets", "buckets")
            if self._expiry:
                self._expiry.cancel()
            if self._open and self._open.id != query.update_id:
                self._discard()
            try:
                upload = await self._add(request, query)
            except BaseException:
                self._discard()
                raise
            if upload.num_missing:
                self._expiry = asyncio.get_running_loop().call_later(PAUSE_S, self._discard)
            else:
                self._open = None
            return upload

    async def _add(self, request: Request, query: Bucket) -> Upload:
        with self._client.admin.staging(self._open.staged if self._open else None) as staged:
            self._open = upload = self._open or Upload(query.update_id, query.buckets, staged)
            upload.aborts |= query.abort_all_requests
            upload.weight_version = query.weight_version or upload.weight_version
            upload.paths[query.bucket] = upload.paths.get(query.bucket) or staged.new_bucket()
            await self._write(request, upload.paths[query.bucket])
        return upload

    async def _write(self, request: Request, path: Path) -> None:
        room, chunks = _BYTES_FOR_A_PARAMETER * self._client.shape.num_parameters + _SLACK_BYTES, request.stream()
        with path.open("w+b") as file:
            try:
                while chunk := await asyncio.wait_for(anext(chunks), STALL_S):
                    if (room := room - len(chunk)) < 0:
                        raise HTTPException(413, "the body is far larger than this model's weights")
                    await asyncio.to_thread(file.write, chunk)
            except TimeoutError:
                raise HTTPException(408, f"the body stalled for {STALL_S:g} s") from None
            file.seek(8)
            if file.read(1) != b"{":
                raise InvalidRequestError("the body must be a safetensors file; JSON and pickles are never read")

    def _discard(self) -> None:
        upload, self._open = self._open, None
        if upload:
            upload.staged.discard()
            self._discarded = [*self._discarded[-_REMEMBERED:], *[upload.id] * (upload.size > 1)]
