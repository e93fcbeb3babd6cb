"""The page at /: a chat, and the server's load."""

import base64
import functools
import hashlib
import re
from collections.abc import Mapping
from importlib import resources

from fastapi.responses import HTMLResponse


def page_response(status: int = 200, headers: Mapping[str, str] | None = None) -> HTMLResponse:
    html, policy = _page()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy, **(headers or {})})


@functools.cache
def _page() -> tuple[str, str]:
    """The policy lets the page's own script and style run, and reach this server, and nothing else."""
    html = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    own = [
        f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for tag, text in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL)
    ]
    fixed = ["default-src 'none'", "connect-src 'self'", "img-src data:", "base-uri 'none'", "frame-ancestors 'none'"]
    return html, "; ".join([*fixed, *own])
