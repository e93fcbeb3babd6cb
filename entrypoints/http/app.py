"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.async_engine import AsyncEngine
from continuo.entrypoints.http.access import middleware
from continuo.entrypoints.http.admin_routes import add_admin_routes
from continuo.entrypoints.http.errors import install_error_handlers, json_response
from continuo.entrypoints.http.exchange import Exchange
from continuo.entrypoints.http.gate import Gate
from continuo.entrypoints.http.metrics import Exporter
from continuo.entrypoints.http.page import page_response
from continuo.entrypoints.http.reading import read_json
from continuo.entrypoints.http.session_routes import add_session_routes
from continuo.entrypoints.protocols import messages, responses, tokens
from continuo.entrypoints.protocols.bodies import Body, Json, openapi_body
from continuo.entrypoints.protocols.messages_input import MessagesBody
from continuo.entrypoints.protocols.pooling import Embeddings, Rerank
from continuo.entrypoints.protocols.reply import TRANSLATIONS
from continuo.entrypoints.protocols.response_store import ResponseStore
from continuo.entrypoints.protocols.translation import Service

_COUNTING: dict[str, tuple[type[Body], Callable[[Json, Service], Json]]] = {
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
    "/v1/messages/count_tokens": (MessagesBody, messages.count_tokens),
    "/v1/responses/input_tokens": (responses.ResponsesBody, responses.count_input_tokens),
}


def build_app(engine: AsyncEngine, gate: Gate) -> FastAPI:
    settings = engine._client.settings
    # FastAPI's pages of docs load scripts from other sites, and its telemetry would record request details.
    no_telemetry: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(
        title="Continuo", docs_url=None, redoc_url=None, telemetry=no_telemetry, middleware=middleware(settings)
    )
    install_error_handlers(app)
    service = Service(engine._client, ResponseStore(settings.response_store_bytes))
    _add_work_routes(app, engine, gate, service)
    _add_state_routes(app, gate, service)
    add_session_routes(app, gate, service)
    if settings.enable_admin:
        add_admin_routes(app, engine, gate)
    return app


def _add_work_routes(app: FastAPI, engine: AsyncEngine, gate: Gate, service: Service) -> None:
    most_bytes = service.client.settings.max_body_bytes

    async def generate(request: Request) -> Response:
        await gate.wait_until_loaded()
        translate = TRANSLATIONS[request.scope["route"].path]
        return Exchange(engine, gate, await read_json(request, most_bytes, lambda body: translate(body, service)))

    async def count(request: Request) -> Response:
        await gate.wait_until_loaded()
        answer, body = _COUNTING[request.scope["route"].path][1], await read_json(request, most_bytes, dict)
        with gate.admit(1):
            return await asyncio.to_thread(lambda: json_response(answer(body, service)))

    for path, translation in TRANSLATIONS.items():
        app.post(
            path, openapi_extra=openapi_body(translation.body_type, samples=translation not in (Embeddings, Rerank))
        )(generate)
    for path, (kind, _) in _COUNTING.items():
        app.post(path, openapi_extra=openapi_body(kind, samples=False))(count)

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise InvalidRequestError("a stored response cannot be streamed again", "stream", "unsupported_parameter")
        return json_response(service.store.get(response_id).response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str) -> Response:
        service.store.get(response_id, remove=True)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _add_state_routes(app: FastAPI, gate: Gate, service: Service) -> None:
    client, settings, created = service.client, service.client.settings, int(time.time())
    names = {"model_path": settings.model, "served_model_name": service.model_name}
    exporter = Exporter(client.router.meter, client.orchestrator.workers, settings.metrics_prefix, service.model_name)

    async def card(name: str) -> Json:
        await gate.wait_until_loaded()
        about = {"id": name, "object": "model", "created": created, "owned_by": "continuo"}
        about |= {"type": "model", "display_name": name, "created_at": time.strftime("%FT%TZ", time.gmtime(created))}
        parent = service.model_name if name in client.adapters else None
        return about | {"max_model_len": client.max_model_len, "parent": parent}

    @app.get("/")
    async def page() -> Response:
        return page_response()

    @app.get("/health")
    @app.get("/health_generate", include_in_schema=False)
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        status = gate.status  # and no cause, since this route needs no key
        return json_response({"status": status}, 200 if status == "ok" else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        return exporter.response(request.headers.get("accept", ""))

    @app.get("/model_info")
    @app.get("/get_model_info", include_in_schema=False)
    async def model_info() -> Response:
        await gate.wait_until_loaded()
        kind = {"is_generation": not client.shape.pooling, "has_image_understanding": bool(client.shape.vision)}
        return json_response(
            names | kind | {"tokenizer_path": settings.model, "weight_version": str(client.weight_version)}
        )

    @app.get("/server_info")
    @app.get("/get_server_info", include_in_schema=False)
    async def server_info() -> Response:
        orchestrator = client.orchestrator
        state = {"status": gate.status, "processes": orchestrator.processes(), "restarts": orchestrator.restarts}
        state |= {"workers": orchestrator.workers(), "tp_size": settings.tensor_parallel_size or 1}
        state["dp_size"] = 1  # a router would address each of several, and replicas here are behind one front
        state |= {"weight_version": client.weight_version, "sessions": len(client.sessions)}
        counts = {"open": gate.open_sequences, **client.sequence_counts()}
        load = {"sequences": counts, "kv_blocks_in_use": client.router.stats.blocks_in_use}
        return json_response(names | state | load | {"metrics": client.router.meter.values()})

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [await card(name) for name in (service.model_name, *client.adapters)]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}  # for Anthropic's SDK
        return json_response({"object": "list", "data": cards} | page)

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        service.check_model(model)
        return json_response(await card(model or service.model_name))
