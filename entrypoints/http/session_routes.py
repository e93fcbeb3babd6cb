"""SGLang's routes for sessions and aborts."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.reading import read_body
from continuo.entrypoints.protocols.bodies import Body, openapi_body
from continuo.entrypoints.protocols.translation import Service


class OpenBody(Body, kw_only=True):
    session_id: str | None = None
    timeout: Any = None


class CloseBody(Body, kw_only=True):
    session_id: str


class AbortBody(Body, kw_only=True):
    rid: str = ""
    session_id: str = ""
    abort_all: bool = False


def add_session_routes(app: FastAPI, gate: Gate, service: Service) -> None:
    client, most_bytes = service.client, service.client.settings.max_body_bytes

    @app.post("/open_session", openapi_extra=openapi_body(OpenBody, samples=False))
    async def open_session(request: Request) -> Response:
        await gate.wait_until_loaded()
        body = await read_body(request, most_bytes, OpenBody)
        return json_response(client.sessions.open(body.session_id, body.timeout).id)

    @app.post("/close_session", openapi_extra=openapi_body(CloseBody, samples=False))
    async def close_session(request: Request) -> Response:
        client.sessions.end((await read_body(request, most_bytes, CloseBody)).session_id)
        return json_response({"success": True})

    @app.post("/abort_request", openapi_extra=openapi_body(AbortBody, samples=False))
    async def abort_request(request: Request) -> Response:
        body = await read_body(request, most_bytes, AbortBody)
        found = True
        if body.abort_all:
            if not client.settings.enable_admin:
                raise HTTPException(403, "abort_all stops other clients' requests, so it needs --enable-admin")
            client.abort(None)
        elif body.session_id:
            turn = client.sessions.find(body.session_id).turn
            if found := bool(turn and not turn.is_over):
                await asyncio.to_thread(client.sessions.cancel(body.session_id))
        elif not body.rid:
            raise InvalidRequestError("give rid, session_id or abort_all", "rid")
        elif body.rid in service.named:
            call, prompts = service.named[body.rid]
            for index in prompts:
                call.abort_prompt(index)
        else:  # the id of a reply, which may have a prefix
            request_id = body.rid.replace("_", "-").rpartition("-")[2]
            found = request_id in client.calls
            client.abort(request_id)
        return json_response({"success": True, "found": found})
