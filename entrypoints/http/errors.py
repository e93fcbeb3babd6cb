"""Errors in OpenAI's shape."""

from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.managers.validation import well_formed


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, media_type="application/json")


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body for an error."""
    param = code = None
    if isinstance(error, InvalidRequestError):
        status, message, param, code = (
            404 if error.code == "model_not_found" else 400,
            str(error),
            error.param,
            error.code,
        )
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ClientDisconnect):
        status, message = 400, "the connection closed before the whole body arrived"
    elif isinstance(error, EngineError):
        status, message = 500, str(error)
    else:
        status, message = 500, "internal error; the server's log has the cause"
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(status)
    return status, {"error": {"message": well_formed(message), "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    if isinstance(error, EngineError) and error.results:  # tied to this request; OpenAI's clients heed the header
        return json_response(body, status, {"x-should-retry": "false"})
    return json_response(body, status, error.headers if isinstance(error, HTTPException) else None)


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (InvalidRequestError, EngineError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
