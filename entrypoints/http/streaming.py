"""A response whose body comes from a plugin, a piece at a time."""

import contextlib
from collections.abc import AsyncGenerator

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from continuo.entrypoints.http.reading import unless_disconnected
from continuo.entrypoints.protocols.bodies import Json
from continuo.entrypoints.protocols.errors import EXPECTED_ERRORS, openai_error

EVENTS = "text/event-stream; charset=utf-8"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


class Streamed(Response):
    """Its headers wait for the first piece, so that a refusal has its status. A client that leaves stops the work."""

    def __init__(self, pieces: AsyncGenerator[bytes, None], media_type: str) -> None:
        super().__init__()
        self._pieces, self._media_type, self._has_begun = pieces, media_type, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await unless_disconnected(Request(scope, receive), self._send(send))
        except ClientDisconnect:
            if not self._has_begun:
                raise
            return
        except EXPECTED_ERRORS as error:
            if not self._has_begun:
                raise
            if self._media_type != EVENTS:
                return  # without its last chunk, so the client sees that the body is cut short
            await send({"type": "http.response.body", "body": event(openai_error(error)[1]), "more_body": True})
        await send({"type": "http.response.body"})

    async def _send(self, send: Send) -> None:
        async with contextlib.aclosing(self._pieces):
            piece: bytes | None = await anext(self._pieces, b"")
            headers = [
                (b"content-type", self._media_type.encode()),
                (b"cache-control", b"no-cache"),
                (b"x-accel-buffering", b"no"),
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._has_begun = True
            while piece is not None:
                if piece:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                piece = await anext(self._pieces, None)
