"""Tells apart clients that share an API key or have none, by a secret that each is given as a cookie."""

import itertools
import secrets

from fastapi import Request, Response

_PREFIX = "continuo_client_"
# A client's first requests may be concurrent, and each gets a secret. Under one name, all but the last would be lost.
_NUM_NAMES = 64


class ClientCookies:
    def __init__(self) -> None:
        self._numbers = itertools.cycle(range(_NUM_NAMES))

    @staticmethod
    def secrets_of(request: Request) -> list[str]:
        return [secret for name, secret in request.cookies.items() if name.startswith(_PREFIX) and secret]

    def secret_for(self, request: Request) -> str:
        """Returns a secret that the client has, or else a new one."""
        known = self.secrets_of(request)
        return known[0] if known else secrets.token_urlsafe(16)

    def set_cookie(self, secret: str, request: Request, response: Response) -> None:
        """Sends the secret as a cookie, unless the client has it already."""
        if secret not in self.secrets_of(request):
            name = f"{_PREFIX}{next(self._numbers)}"
            # With no path, the cookie takes the request's, under whatever prefix a proxy has added.
            response.set_cookie(name, secret, path=None, httponly=True, samesite="strict")
