"""The routes that tell of the server and its models."""

import time

from fastapi import FastAPI, Request, Response

from continuo.configs.server_paths import paths_in, without_paths
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.hosting.hosted import Hosted
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.metrics import Exporter
from continuo.entrypoints.http.page import page_response
from continuo.entrypoints.http.services import Services
from continuo.entrypoints.protocols.bodies import Json


def add_state_routes(app: FastAPI, services: Services) -> None:
    catalog, created = services.catalog, int(time.time())
    exporter = Exporter(catalog)

    async def card(model: Hosted, name: str) -> Json:
        if not catalog.is_listed:
            await catalog.ready(model)
        about = {"id": name, "object": "model", "created": created, "owned_by": "continuo"}
        about |= {"type": "model", "display_name": name, "created_at": time.strftime("%FT%TZ", time.gmtime(created))}
        engine, parent = catalog.engines.get(model.name), model.name if name in model.aliases else None
        length = engine.max_model_len if engine and model.status not in ("starting", "failed") else None
        return about | {"max_model_len": length, "parent": parent, "category": model.category, "status": model.status}

    @app.get("/")
    async def page() -> Response:
        return page_response()

    @app.get("/health")
    @app.get("/health_generate", include_in_schema=False)
    @app.head("/health", include_in_schema=False)
    async def health() -> Response:
        status = catalog.status  # and no cause, since this route needs no key
        each = {"models": {model.name: model.status for model in catalog.models}} if catalog.is_listed else {}
        return json_response({"status": status} | each, 200 if status in ("ok", "degraded") else 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        return exporter.response(request.headers.get("accept", ""))

    @app.get("/model_info")
    @app.get("/get_model_info", include_in_schema=False)
    async def model_info(model: str = "") -> Response:
        _, service = await services.named(model)
        client = service.client
        names = dict.fromkeys(
            ["model_path", "tokenizer_path"], _public_source(client.settings.model, service.model_name)
        )
        kind = {"is_generation": not client.shape.pooling, "has_image_understanding": bool(client.shape.vision)}
        return json_response(
            names | kind | {"served_model_name": service.model_name, "weight_version": str(client.weight_version)}
        )

    @app.get("/server_info")
    @app.get("/get_server_info", include_in_schema=False)
    async def server_info(model: str = "") -> Response:
        info = _describe(catalog, services.find(model)) | {"status": catalog.status}
        return json_response(
            info | ({"models": [_describe(catalog, own) for own in catalog.models]} if catalog.is_listed else {})
        )

    @app.get("/v1/models")
    async def list_models() -> Response:
        cards = [await card(model, name) for model in catalog.models for name in (model.name, *model.aliases)]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}  # for Anthropic's SDK
        return json_response({"object": "list", "data": cards} | page)

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model = services.find(name)
        return json_response(await card(model, name if name in model.aliases else model.name))


def _public_source(source: str, served_name: str) -> str:
    """Gives a Hub name as it is. For a folder, clients get only the name that it is served under."""
    return served_name if paths_in(source) else source


def _describe(catalog: Catalog, model: Hosted) -> Json:
    info: Json = {
        "served_model_name": model.name,
        "category": model.category,
        "status": model.status,
        "error": model.failure and without_paths(model.failure),
    }
    info |= {"processes": model.processes(), "workers": model.workers(), "restarts": model.restarts}
    if not (engine := catalog.engines.get(model.name)):
        return info
    client = engine.client
    info |= {"model_path": _public_source(client.settings.model, model.name)}
    # A router would address each of several replicas, and here they are behind one front.
    info |= {"tp_size": client.settings.tensor_parallel_size or 1, "dp_size": 1}
    info |= {"weight_version": client.weight_version, "sessions": len(client.sessions), "metrics": engine.metrics()}
    counts = {"open": catalog.gate.open_sequences, **client.sequence_counts()}
    return info | {"sequences": counts, "kv_blocks_in_use": client.outputs.stats.blocks_in_use}
