"""Carries text in the fields that the APIs define as opaque, so that it returns with the next request.

Nothing is encrypted: the text is only in base64.
"""

import base64
import contextlib
from typing import Any

_PREFIX = "continuo:"


def as_opaque(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def from_opaque(value: Any) -> str | None:
    """Returns the text in a value, or None if another server made that."""
    if isinstance(value, str) and value.startswith(_PREFIX):
        with contextlib.suppress(ValueError):
            return base64.b64decode(value.removeprefix(_PREFIX)).decode()
    return None
