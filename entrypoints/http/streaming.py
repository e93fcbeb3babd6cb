"""Sends a response's body a chunk at a time."""

import contextlib
from collections.abc import AsyncGenerator

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from continuo.entrypoints.http.reading import unless_disconnected
from continuo.entrypoints.protocols import sse
from continuo.entrypoints.protocols.errors import EXPECTED_ERRORS, api_error


async def start_stream(send: Send, media_type: str) -> None:
    headers = [
        (b"content-type", media_type.encode()),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx holds the chunks back
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def send_chunk(send: Send, chunk: bytes) -> None:
    if chunk:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def end_stream(send: Send) -> None:
    await send({"type": "http.response.body"})


class ChunkedResponse(Response):
    """Sends a generator's chunks. A client that leaves closes the generator.

    Unlike Starlette's `StreamingResponse`, it holds its headers until the first chunk, so a refusal has its status.
    """

    def __init__(self, chunks: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__()
        self._chunks = chunks
        self._media_type = media_type
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(Request(scope, receive), self._send_chunks(send))
        except (ClientDisconnect, *EXPECTED_ERRORS) as error:
            if not self._has_started:
                raise
            if isinstance(error, ClientDisconnect) or self._media_type != sse.MEDIA_TYPE:
                return  # without its last chunk, so the client sees that the body is cut short
            await send_chunk(send, sse.frame(api_error(error).openai_body()))
        await end_stream(send)

    async def _send_chunks(self, send: Send) -> None:
        async with contextlib.aclosing(self._chunks):
            first_chunk = await anext(self._chunks, b"")
            await start_stream(send, self._media_type)
            self._has_started = True
            await send_chunk(send, first_chunk)
            async for chunk in self._chunks:
                await send_chunk(send, chunk)
