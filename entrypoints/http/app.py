"""The app, and the routes that generate or count tokens."""

import asyncio
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.hosting.engine_model import EngineModel
from continuo.entrypoints.hosting.hosted import Hosted
from continuo.entrypoints.http.access import middleware, owner_of
from continuo.entrypoints.http.admin_routes import add_admin_routes
from continuo.entrypoints.http.errors import install_error_handlers, json_response
from continuo.entrypoints.http.exchange import Exchange
from continuo.entrypoints.http.reading import off_loop_if_large, read_json, wait_for_model
from continuo.entrypoints.http.services import Services
from continuo.entrypoints.http.session_routes import add_session_routes
from continuo.entrypoints.http.state_routes import add_state_routes
from continuo.entrypoints.protocols import messages, responses, tokens
from continuo.entrypoints.protocols.bodies import Body, Json, openapi_body
from continuo.entrypoints.protocols.messages_input import MessagesBody
from continuo.entrypoints.protocols.pooling import Embeddings, Rerank
from continuo.entrypoints.protocols.reply import TRANSLATIONS
from continuo.entrypoints.protocols.translation import Service

_COUNTING: dict[str, tuple[type[Body], Callable[[Json, Service], Json]]] = {
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
    "/v1/messages/count_tokens": (MessagesBody, messages.count_tokens),
    "/v1/responses/input_tokens": (responses.ResponsesBody, responses.count_input_tokens),
}


def build_app(catalog: Catalog) -> FastAPI:
    settings, services = catalog.settings, Services(catalog)
    # FastAPI's pages of docs load scripts from other sites, and its telemetry would record request details.
    no_telemetry: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(
        title="Continuo", docs_url=None, redoc_url=None, telemetry=no_telemetry, middleware=middleware(settings)
    )
    install_error_handlers(app)
    _add_work_routes(app, services)
    add_state_routes(app, services)
    add_session_routes(app, services)
    if settings.enable_admin:
        add_admin_routes(app, services)
    categories = {model.category for model in catalog.models}
    if categories & {"asr", "tts"}:
        from continuo.entrypoints.http.audio_routes import add_audio_routes

        add_audio_routes(app, catalog)
    if "diffusion" in categories:
        from continuo.entrypoints.http.picture_routes import add_picture_routes

        add_picture_routes(app, catalog)
    return app


def _add_work_routes(app: FastAPI, services: Services) -> None:
    catalog, most_bytes = services.catalog, services.catalog.settings.max_body_bytes

    def asked(body: Json) -> str:
        return name if isinstance(name := body.get("model"), str) else ""

    def renamed(body: Json, model: Hosted) -> Json:
        """An engine knows no stock names."""
        return body if asked(body) in ("", *model.aliases) else body | {"model": model.name}

    async def generate(request: Request) -> Response:
        catalog.gate.refuse_if_draining()
        translate, body = TRANSLATIONS[request.scope["route"].path], await read_json(request, most_bytes)
        model = catalog.find("embedding" if translate in (Embeddings, Rerank) else "llm", asked(body))
        await wait_for_model(request, catalog, model)
        if not isinstance(model, EngineModel):
            from continuo.entrypoints.http.plugin_text import answer_by_plugin

            return await answer_by_plugin(request, catalog, model, body)
        engine, service = services.of_loaded(model)
        service = services.for_caller(service, request)
        translation = await off_loop_if_large(request, lambda: translate(renamed(body, model), service))
        return Exchange(engine, catalog.gate, translation, owner_of(request.scope))

    async def count(request: Request) -> Response:
        answer, body = _COUNTING[request.scope["route"].path][1], await read_json(request, most_bytes)
        _, service = await services.of(model := services.find(asked(body)))
        service = services.for_caller(service, request)
        with catalog.gate.admit(1):
            return await asyncio.to_thread(lambda: json_response(answer(renamed(body, model), service)))

    for path, translation in TRANSLATIONS.items():
        samples = translation not in (Embeddings, Rerank)
        app.post(path, openapi_extra=openapi_body(translation.body_type, samples))(generate)
    for path, (kind, _) in _COUNTING.items():
        app.post(path, openapi_extra=openapi_body(kind, samples=False))(count)

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise InvalidRequestError("a stored response cannot be streamed again", "stream", "unsupported_parameter")
        return json_response(services.store_for(request).get(response_id).response)

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        services.store_for(request).get(response_id, remove=True)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})
