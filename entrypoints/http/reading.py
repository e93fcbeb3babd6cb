"""Reads a request's JSON, within limits that keep one body from stalling the server."""

import asyncio
import json
from typing import Any

from fastapi import Request
from starlette.exceptions import HTTPException

from continuo.configs.errors import InvalidRequestError
from continuo.configs.limits import MAX_JSON_DEPTH, MAX_JSON_ITEMS

_QUICK_BYTES = 1 << 16


async def read_json(request: Request, most_bytes: int) -> dict[str, Any]:
    too_large = HTTPException(413, f"the body is larger than {most_bytes} bytes (--max-body-bytes)")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():  # a chunked body states no length
        data += chunk
        if len(data) > most_bytes:
            raise too_large
    return _parse(data) if len(data) <= _QUICK_BYTES else await asyncio.to_thread(_parse, data)


def _parse(data: bytearray) -> dict[str, Any]:
    too_deep = InvalidRequestError(f"the body's JSON is nested more than {MAX_JSON_DEPTH} levels deep")
    containers = data.count(b"[") + data.count(b"{")
    if containers + data.count(b",") > MAX_JSON_ITEMS:  # the parser holds the GIL, so this is counted first
        raise HTTPException(413, f"the body has more than {MAX_JSON_ITEMS} commas and opening brackets")
    try:
        parsed = json.loads(data)  # msgspec's parser refuses lone surrogates, which real clients send
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if containers > MAX_JSON_DEPTH and _is_deeper_than(parsed, MAX_JSON_DEPTH):
        raise too_deep
    return parsed


def _is_deeper_than(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        members = (member for outer in level for member in (outer.values() if type(outer) is dict else outer))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)
