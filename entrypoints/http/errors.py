"""Turns errors into responses, in the shape that the route's clients read."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.entrypoints.protocols.errors import anthropic_error, openai_error


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def error_response(error: Exception, path: str) -> Response:
    status, body = (anthropic_error if path.startswith("/v1/messages") else openai_error)(error)
    if isinstance(error, EngineError) and error.results:  # tied to this request; both SDKs heed the header
        return json_response(body, status, {"x-should-retry": "false"})
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope["path"])

    for kind in (InvalidRequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
