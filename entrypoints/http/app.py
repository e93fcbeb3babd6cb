"""The routes."""

import reprlib
import time

from fastapi import FastAPI, HTTPException, Request, Response

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.async_engine import AsyncEngine, AsyncStream
from continuo.entrypoints.http.bodies import ChatBody, CompletionBody, openapi_body, parse_body
from continuo.entrypoints.http.chat import ChatDialect, translate_chat
from continuo.entrypoints.http.completions import CompletionDialect, translate_completion
from continuo.entrypoints.http.errors import install_error_handlers, json_response
from continuo.entrypoints.http.exchange import Exchange


def build_app(engine: AsyncEngine) -> FastAPI:
    client = engine._client
    name = client.settings.served_model_name or client.settings.model
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "continuo",
        "max_model_len": engine.max_model_len,
    }
    # FastAPI's pages of docs load scripts from other sites, and its telemetry would record request details.
    no_telemetry = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
    app = FastAPI(title="Continuo", docs_url=None, redoc_url=None, telemetry=no_telemetry)  # type: ignore[arg-type]
    install_error_handlers(app)

    def check_model(asked: str) -> None:
        if asked not in ("", name):
            message = f"the model {reprlib.repr(asked)} is not served here; {name!r} is"
            raise InvalidRequestError(message, "model", "model_not_found")

    @app.get("/health")
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        if client.router.failure:
            raise HTTPException(503, client.router.failure)
        return json_response({"status": "ok"})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{model:path}")
    async def retrieve_model(model: str) -> Response:
        check_model(model)
        return json_response(card)

    @app.post("/v1/completions", openapi_extra=openapi_body(CompletionBody))
    async def complete(request: Request) -> Response:
        body, params = parse_body(await request.body(), CompletionBody)
        check_model(body.model)
        stream = AsyncStream(engine, *translate_completion(body, params, client.sampling_defaults))
        dialect = CompletionDialect(client.vocabulary, params.get("skip_special_tokens", True))
        return Exchange(stream, dialect, body, name)

    @app.post("/v1/chat/completions", openapi_extra=openapi_body(ChatBody))
    async def chat(request: Request) -> Response:
        body, params = parse_body(await request.body(), ChatBody)
        check_model(body.model)
        stream = AsyncStream(engine, *translate_chat(body, params))
        return Exchange(stream, ChatDialect(client.vocabulary, body.top_logprobs), body, name)

    return app
