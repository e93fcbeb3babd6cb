"""Receives a weight update over HTTP, in buckets that are each one request's body. One update is open at a time."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from fastapi import Request

from continuo.configs.errors import BodyTimeoutError, ConflictError, InvalidRequestError, TooLargeError
from continuo.engine.client.client import EngineClient
from continuo.engine.weights.staging import Staged
from continuo.entrypoints.hosting.admission import AdmissionControl

_BYTES_PER_PARAMETER = 12  # float32, with room for a tied head and for what the count leaves out
_SLACK_BYTES = 64 << 20
STALL_S = 30.0  # the longest silence inside a bucket
PAUSE_S = 600.0  # the longest wait between two buckets
_MAX_DISCARDED_IDS = 1024
_HEADER_OFFSET = 8  # a safetensors file begins with its JSON header's length
_Name = Annotated[str, msgspec.Meta(max_length=256)]


class Bucket(msgspec.Struct, kw_only=True):
    """The query parameters that come with one bucket."""

    abort_all_requests: bool = False
    weight_version: _Name | None = None
    update_id: _Name = ""
    bucket: Annotated[int, msgspec.Meta(ge=0)] = 0
    buckets: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclass
class Upload:
    """One update, and the buckets that have arrived."""

    id: str
    num_buckets: int
    staged: Staged
    paths: dict[int, Path] = field(default_factory=dict)  # by bucket
    aborts: bool = False  # this and the next may come with any bucket
    weight_version: str | None = None

    @property
    def num_missing(self) -> int:
        return self.num_buckets - len(self.paths)


class Uploads:
    """One engine's open update."""

    def __init__(self, client: EngineClient, admission: AdmissionControl) -> None:
        self._client = client
        self._admission = admission
        self._lock = asyncio.Lock()
        self._open: Upload | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._discarded_ids = deque[str](maxlen=_MAX_DISCARDED_IDS)

    async def receive(self, request: Request, query: Bucket) -> Upload:
        """Stores one bucket, and returns its update. An error while it is stored discards the whole update."""
        if query.bucket >= query.buckets or (query.buckets > 1 and not query.update_id):
            raise InvalidRequestError("bucket must be below buckets, and several need an update_id", "bucket")
        async with self._lock:
            if query.update_id in self._discarded_ids:
                raise ConflictError("that update was discarded unfinished; send all of it again, with a new update_id")
            if self._open and self._open.id == query.update_id and self._open.num_buckets != query.buckets:
                raise InvalidRequestError(f"that update has {self._open.num_buckets} buckets", "buckets")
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
        self._admission.refuse_if_draining()
        with self._client.admin.staging(self._open.staged if self._open else None) as staged:
            if self._open is None:
                self._open = Upload(query.update_id, query.buckets, staged)
            upload = self._open
            upload.aborts |= query.abort_all_requests
            upload.weight_version = query.weight_version or upload.weight_version
            if query.bucket not in upload.paths:
                upload.paths[query.bucket] = staged.new_bucket()
            await self._write(request, upload.paths[query.bucket])
        return upload

    async def _write(self, request: Request, path: Path) -> None:
        bytes_left = _BYTES_PER_PARAMETER * self._client.model_config.num_parameters + _SLACK_BYTES
        chunks = request.stream()
        with path.open("w+b") as file:
            try:
                while chunk := await asyncio.wait_for(anext(chunks), STALL_S):
                    bytes_left -= len(chunk)
                    if bytes_left < 0:
                        raise TooLargeError("the body is far larger than this model's weights")
                    await asyncio.to_thread(file.write, chunk)
                    self._admission.refuse_if_draining()
            except TimeoutError:
                raise BodyTimeoutError(f"the body stalled for {STALL_S:g} s") from None
            file.seek(_HEADER_OFFSET)
            if file.read(1) != b"{":
                raise InvalidRequestError("the body must be a safetensors file; JSON and pickles are never read")

    def _discard(self) -> None:
        if self._open is None:
            return
        upload = self._open
        self._open = None
        upload.staged.discard()
        if upload.num_buckets > 1:  # its later buckets must not begin it anew
            self._discarded_ids.append(upload.id)
