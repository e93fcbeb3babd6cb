"""Reads a request's credentials and checks them against the API key, for HTTP's headers and gRPC's metadata alike."""

import hashlib
import hmac
from collections.abc import Iterable

RawHeaders = Iterable[tuple[bytes, bytes]]


class ApiKey:
    """Checks credentials against the server's keys, in constant time."""

    def __init__(self, *keys: str) -> None:
        # Digests are compared, so not even a key's length shows.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    def matches(self, headers: RawHeaders) -> bool:
        """Whether the headers present one of the keys."""
        digests = (hashlib.sha256(credential).digest() for credential in credentials_in(headers))
        return any(hmac.compare_digest(digest, known) for digest in digests for known in self._digests)


def credentials_in(headers: RawHeaders) -> set[bytes]:
    """Returns what `X-Api-Key` and `Authorization` present."""
    found = set()
    for name, value in headers:
        if name == b"x-api-key":
            found.add(value.strip())
        elif name == b"authorization":
            scheme, _, rest = value.partition(b" ")
            # Another scheme, such as a proxy's Basic, still identifies the caller. The zero keeps it from being a key.
            found.add(rest.strip() if scheme.lower() == b"bearer" else b"\0" + value)
    return found - {b""}
