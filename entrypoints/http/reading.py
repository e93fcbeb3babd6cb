"""Reads a request's body, within limits that keep it from stalling the server."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from continuo.configs.limits import MAX_JSON_ITEMS
from continuo.entrypoints.protocols.bodies import AnyBody, Json, parse_body, parse_json

T = TypeVar("T")
_QUICK_BYTES = 1 << 16


async def read_body(request: Request, most_bytes: int, kind: type[AnyBody]) -> AnyBody:
    """For a route whose body may be left out."""
    return await read_json(request, most_bytes, lambda parsed: parse_body(parsed, kind)[0], if_empty=b"{}")


async def read_json(request: Request, most_bytes: int, then: Callable[[Json], T], if_empty: bytes = b"") -> T:
    """`then` takes the parsed body. For a large one both run off the event loop."""
    too_large = HTTPException(413, f"the body is larger than {most_bytes} bytes (--max-body-bytes)")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():  # a chunked body states no length
        data += chunk
        if len(data) > most_bytes:
            raise too_large

    def parse() -> T:
        if sum(map(data.count, (b"[", b"{", b","))) > MAX_JSON_ITEMS:  # the parser holds the GIL, so count first
            raise HTTPException(413, f"the body has more than {MAX_JSON_ITEMS} commas and opening brackets")
        return then(parse_json(data or bytearray(if_empty), "the body"))

    return parse() if len(data) <= _QUICK_BYTES else await asyncio.to_thread(parse)
