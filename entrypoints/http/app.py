"""The routes."""

import reprlib
import time
from typing import Any

from fastapi import FastAPI, Request, Response

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.http.access import middleware
from continuo.entrypoints.http.bodies import AnyBody, ChatBody, CompletionBody, openapi_body, parse_body
from continuo.entrypoints.http.chat import ChatDialect, translate_chat
from continuo.entrypoints.http.completions import CompletionDialect, translate_completion
from continuo.entrypoints.http.errors import install_error_handlers, json_response
from continuo.entrypoints.http.exchange import Exchange, Json
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.reading import read_json


def build_app(engine: AsyncEngine, gate: Gate) -> FastAPI:
    client, settings = engine._client, engine._client.settings
    name, created = settings.served_model_name or settings.model, int(time.time())
    # FastAPI's pages of docs load scripts from other sites, and its telemetry would record request details.
    no_telemetry: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(
        title="Continuo", docs_url=None, redoc_url=None, telemetry=no_telemetry, middleware=middleware(settings)
    )
    install_error_handlers(app)

    def check_model(asked: str) -> None:
        if asked not in ("", name):
            message = f"the model {reprlib.repr(asked)} is not served here; {name!r} is"
            raise InvalidRequestError(message, "model", "model_not_found")

    async def card() -> Json:
        await gate.wait_until_loaded()
        about = {"id": name, "object": "model", "created": created, "owned_by": "continuo"}
        return about | {"max_model_len": engine.max_model_len}

    async def read(request: Request, kind: type[AnyBody]) -> tuple[AnyBody, Json]:
        await gate.wait_until_loaded()
        body, params = parse_body(await read_json(request, settings.max_body_bytes), kind)
        check_model(body.model)
        return body, params

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        status = gate.status  # and no cause, since this route needs no key
        return json_response({"status": status}, 200 if status == "ok" else 503)

    @app.get("/server_info")
    async def server_info() -> Response:
        processes = [{"role": role, "pid": pid} for role, pid in client.orchestrator.pids().items()]
        state = {"status": gate.status, "processes": processes, "restarts": client.orchestrator.restarts}
        counts = {"open": gate.open_sequences, **client.sequence_counts()}
        load = {"sequences": counts, "kv_blocks_in_use": client.router.stats.blocks_in_use}
        return json_response({"model_path": settings.model, "served_model_name": name, **state, **load})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [await card()]})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        check_model(model)
        return json_response(await card())

    @app.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
    async def complete(request: Request) -> Response:
        body, params = await read(request, CompletionBody)
        dialect = CompletionDialect(client.vocabulary, params.get("skip_special_tokens", True))
        return Exchange(
            engine, gate, *translate_completion(body, params, client.sampling_defaults), dialect, body, name
        )

    @app.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
    async def chat(request: Request) -> Response:
        body, params = await read(request, ChatBody)
        dialect = ChatDialect(client.vocabulary, body.top_logprobs)
        return Exchange(engine, gate, *translate_chat(body, params), dialect, body, name)

    return app
