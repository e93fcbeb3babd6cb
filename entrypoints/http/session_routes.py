"""SGLang's routes for sessions and aborts."""

import asyncio
from typing import Any, ClassVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from continuo.configs.errors import InvalidRequestError, SessionError
from continuo.configs.fates import Fates, no_effect
from continuo.engine.client.sessions import Sessions
from continuo.entrypoints.http.access import owner_of
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.reading import read_body
from continuo.entrypoints.http.services import Services
from continuo.entrypoints.protocols.bodies import Body, openapi_body
from continuo.entrypoints.protocols.fields import CACHED_ANYWAY, ONLY_A_LABEL, each


class OpenBody(Body, kw_only=True):
    fates: ClassVar[Fates] = {
        **each("rid http_worker_ipc", ONLY_A_LABEL),
        "capacity_of_str_len": no_effect("a session may fill the context"),
        "streaming": CACHED_ANYWAY,
    }
    session_id: str | None = None
    timeout: Any = None


class CloseBody(Body, kw_only=True):
    fates: ClassVar[Fates] = each("rid http_worker_ipc", ONLY_A_LABEL)
    session_id: str


class AbortBody(Body, kw_only=True):
    fates: ClassVar[Fates] = each(
        "abort_message finished_reason weight_versions prefill_weight_versions from_non_owner http_worker_ipc",
        ONLY_A_LABEL,
    )
    rid: str = ""
    session_id: str = ""
    abort_all: bool = False


def add_session_routes(app: FastAPI, services: Services) -> None:
    catalog, settings = services.catalog, services.catalog.settings

    @app.post("/open_session", openapi_extra=openapi_body(OpenBody, samples=False))
    async def open_session(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, OpenBody)
        _, service = await services.named(body.model)
        sessions = service.client.sessions
        session_id = sessions.open(body.session_id, body.timeout).id
        service.session_owners.note(owner_of(request.scope), session_id, sessions)
        return json_response(session_id)

    @app.post("/close_session", openapi_extra=openapi_body(CloseBody, samples=False))
    async def close_session(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes, CloseBody)
        sessions_of(body.model, body.session_id, owner_of(request.scope)).end(body.session_id)
        return json_response({"success": True})

    @app.post("/abort_request", openapi_extra=openapi_body(AbortBody, samples=False))
    async def abort_request(request: Request) -> Response:
        body, found = await read_body(request, settings.max_body_bytes, AbortBody), True
        owner, is_admin = owner_of(request.scope), settings.enable_admin
        if body.abort_all:
            if not is_admin:
                raise HTTPException(403, "abort_all stops other clients' requests, so it needs --enable-admin")
            for name, engine in catalog.engines.items():
                if not body.model or name == services.find(body.model).name:
                    await engine.abort()
        elif body.session_id:
            sessions = sessions_of(body.model, body.session_id, None if is_admin else owner)
            turn = sessions.find(body.session_id).turn
            if found := bool(turn and not turn.is_over):
                await asyncio.to_thread(sessions.cancel(body.session_id))
        elif body.rid:
            found = sum(used.request_names.abort(owner, body.rid, is_admin) for used in services.in_use.values()) > 0
        else:
            raise InvalidRequestError("give rid, session_id or abort_all", "rid")
        return json_response({"success": True, "found": found})

    def sessions_of(name: str, session_id: str, owner: bytes | None) -> Sessions:
        """Even while the server drains. With no `owner`, the session may be anyone's."""
        if not (engine := catalog.engines.get(model_name := services.find(name).name)):
            raise SessionError("that model has no session", "session_not_found")
        if owner is not None and (service := services.in_use.get(model_name)):
            service.session_owners.check(owner, session_id)
        return engine.client.sessions
