"""Who may call the server: the API key, CORS and TLS."""

import hashlib
import hmac
import ipaddress
import json
import logging
import os
import ssl
from collections.abc import Iterable

from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from continuo.configs.settings import Settings
from continuo.entrypoints.http.errors import error_response
from continuo.entrypoints.http.page import page_response

logger = logging.getLogger(__name__)


class Key:
    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()  # digests are compared, so not even its length shows

    def opens(self, headers: Iterable[tuple[bytes, bytes]]) -> bool:
        return any(self._is_in(*header) for header in headers)

    def _is_in(self, name: bytes, value: bytes) -> bool:
        if name == b"authorization" and value[:7].lower() == b"bearer ":
            value = value[7:]
        elif name != b"x-api-key":
            return False
        return hmac.compare_digest(hashlib.sha256(value.strip()).digest(), self._digest)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, Key(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/health" or self._key.opens(scope["headers"]):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        challenge = {"WWW-Authenticate": "Bearer"}
        if scope["path"] == "/" and b"text/html" in dict(scope["headers"]).get(b"accept", b""):
            return await page_response(401, challenge)(scope, receive, send)  # it holds no data, and asks for the key
        await error_response(HTTPException(401, message, challenge), scope["path"])(scope, receive, send)


def api_key(settings: Settings) -> str | None:
    key = os.environ.get("CONTINUO_API_KEY") if settings.api_key is None else settings.api_key
    if key is None:
        return None
    # An empty key is most likely a secret that failed to load, and must not leave the door open.
    if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
        raise ValueError("the API key (--api-key or CONTINUO_API_KEY) must be printable ASCII, and not empty")
    return key


def middleware(settings: Settings) -> list[Middleware]:
    layers = []
    if origins := _origins(settings.allowed_origins):  # first, because a browser's preflight carries no key
        exposed = ["Retry-After", "X-Request-Id", "Request-Id"]
        options = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": exposed}
        layers.append(Middleware(CORSMiddleware, allow_origins=origins, **options))  # type: ignore[arg-type]
    if key := api_key(settings):
        layers.append(Middleware(RequireKey, key))
    return layers


def _origins(given: str | tuple[str, ...] | None) -> list[str]:
    if isinstance(given, str):
        try:
            given = json.loads(given) if given.startswith("[") else tuple(given.split(","))
        except ValueError as error:
            raise ValueError(f"--allowed-origins is not a valid JSON list: {error}") from None
    origins = [str(origin).strip().removesuffix("/") for origin in given or ()]
    for origin in origins:
        if origin != "*" and "://" not in origin:
            raise ValueError(f"--allowed-origins has {origin!r}, which is neither * nor like https://example.com")
    return origins


def check_tls(settings: Settings) -> None:
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            raise ValueError(f"--ssl-certfile and --ssl-keyfile must be PEM files, with no password: {error}") from None
    elif settings.ssl_keyfile:
        raise ValueError("--ssl-keyfile needs --ssl-certfile")


def warn_if_open(settings: Settings, address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not api_key(settings):
        logger.warning("listening on %s with no API key: anyone who can reach it may use it. Set --api-key", address)
