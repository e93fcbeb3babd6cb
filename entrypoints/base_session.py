"""What `Session` and `AsyncSession` have in common."""

import contextlib

from continuo.configs.errors import InvalidRequestError, SessionError
from continuo.entrypoints.base_engine import BaseEngine


class BaseSession:
    def __init__(self, engine: BaseEngine, session_id: str | None, timeout: float | None) -> None:
        if session_id is not None and timeout is not None:
            raise InvalidRequestError("a session's timeout is set when it opens", "timeout")
        self._engine = engine
        self._sessions = engine.client.sessions
        if session_id is None:
            self._state = self._sessions.open(timeout=timeout)
        else:
            self._state = self._sessions.find(session_id)

    @property
    def id(self) -> str:
        return self._state.id

    @property
    def token_ids(self) -> list[int]:
        """The tokens of every prompt and output, in the turns that are over."""
        if turn := self._state.turn:
            turn.settle()
        return list(self._state.history.token_ids)

    def _end(self) -> None:
        with contextlib.suppress(SessionError):
            self._sessions.end(self.id)
