"""The errors that callers see."""

import difflib
from collections.abc import Iterable
from typing import Any


class InvalidRequestError(ValueError):
    """A request that was refused before any work began. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class SessionError(InvalidRequestError):
    """`code` is session_not_found, session_ended, session_busy, session_exists or too_many_sessions."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, "session_id", code)


class EngineError(RuntimeError):
    """The engine is closed or has failed, or it could not finish a request that it had accepted.

    In the last case `results` holds the call's results, in which the failed outputs end with `abort`.
    """

    def __init__(self, message: str, results: list[Any] | None = None) -> None:
        super().__init__(message)
        self.results = results


class UnavailableError(EngineError):
    """The model cannot take requests, though the server is up."""


class AsleepError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the engine is asleep; wake both its weights and its KV cache first")


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f"unknown {kind} {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
