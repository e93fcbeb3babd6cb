"""TEMPORARY."""

from continuo.entrypoints.http.client_cookies import ClientCookies

Visitors = ClientCookies
