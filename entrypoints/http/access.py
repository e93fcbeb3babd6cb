"""Decides who may call the HTTP server, by the API key and CORS."""

import hashlib
import ipaddress
import logging

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from continuo.configs.access import allowed_origins, api_keys
from continuo.configs.errors import AuthenticationError
from continuo.configs.server_settings import ServerSettings
from continuo.entrypoints.hosting.api_key import ApiKey, credentials_in
from continuo.entrypoints.http.errors import error_response
from continuo.entrypoints.http.origins import RefuseOtherSites
from continuo.entrypoints.http.page import page_response

logger = logging.getLogger(__name__)


def owner_of(scope: Scope) -> bytes:
    """Returns the identity that owns what a request stores: a digest of the credentials that it presents."""
    return hashlib.sha256(b"\n".join(sorted(credentials_in(scope["headers"])))).digest()


class RequireKey:
    """Middleware that refuses a request without the API key, on every route but /health."""

    def __init__(self, app: ASGIApp, *keys: str) -> None:
        self._app = app
        self._key = ApiKey(*keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._key.matches(scope["headers"]):
            await self._app(scope, receive, send)
        else:
            await _refusal(scope)(scope, receive, send)


def _refusal(scope: Scope) -> Response:
    if scope["path"] == "/" and b"text/html" in dict(scope["headers"]).get(b"accept", b""):
        return page_response(401, {"WWW-Authenticate": "Bearer"})  # the page holds no data, and asks for the key
    error = AuthenticationError("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
    return error_response(error, scope["path"])


def middleware(settings: ServerSettings) -> list[Middleware]:
    """Returns the layers that guard every route, outermost first."""
    layers = []
    if origins := allowed_origins(settings):  # first, because a browser's preflight carries no key
        exposed = ["Retry-After", "X-Request-Id", "Request-Id"]
        options = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": exposed}
        layers.append(Middleware(CORSMiddleware, allow_origins=origins, **options))  # type: ignore[arg-type]
    if keys := api_keys(settings):
        layers.append(Middleware(RequireKey, *keys))
    else:
        layers.append(Middleware(RefuseOtherSites, settings))
    return layers


def warn_if_open(settings: ServerSettings, address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not api_keys(settings):
        logger.warning("listening on %s with no API key: anyone who can reach it may use it. Set --api-key", address)
