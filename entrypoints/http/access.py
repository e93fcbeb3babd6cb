"""Who may call the server: the API key, CORS and TLS."""

import hashlib
import hmac
import ipaddress
import logging
from collections.abc import Iterable

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from continuo.configs.access import allowed_origins, api_key
from continuo.configs.errors import AuthenticationError
from continuo.configs.server_settings import ServerSettings
from continuo.entrypoints.http.errors import error_response
from continuo.entrypoints.http.origins import RefuseOtherSites
from continuo.entrypoints.http.page import page_response

logger = logging.getLogger(__name__)

RawHeaders = Iterable[tuple[bytes, bytes]]


class ApiKey:
    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()  # digests are compared, so not even its length shows

    def matches(self, headers: RawHeaders) -> bool:
        """Whether the headers present this key."""
        digests = (hashlib.sha256(credential).digest() for credential in _credentials(headers))
        return any(hmac.compare_digest(digest, self._digest) for digest in digests)

    opens = matches  # TEMPORARY


Key = ApiKey  # TEMPORARY


def owner_of(scope: Scope) -> bytes:
    """Returns the identity that owns what a request stores: a digest of the credentials that it presents."""
    return hashlib.sha256(b"\n".join(sorted(_credentials(scope["headers"])))).digest()


def _credentials(headers: RawHeaders) -> set[bytes]:
    found = set()
    for name, value in headers:
        if name == b"x-api-key":
            found.add(value.strip())
        elif name == b"authorization":
            scheme, _, rest = value.partition(b" ")
            # Another scheme, such as a proxy's Basic, still identifies the caller. The zero keeps it from being a key.
            found.add(rest.strip() if scheme.lower() == b"bearer" else b"\0" + value)
    return found - {b""}


class RequireKey:
    """Middleware that refuses a request without the API key, on every route but /health."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = ApiKey(key)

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
    if key := api_key(settings.api_key):
        layers.append(Middleware(RequireKey, key))
    else:
        layers.append(Middleware(RefuseOtherSites, settings))
    return layers


def warn_if_open(settings: ServerSettings, address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback and not api_key(settings.api_key):
        logger.warning("listening on %s with no API key: anyone who can reach it may use it. Set --api-key", address)
