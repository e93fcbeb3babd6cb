"""Sessions: token histories that live in the caller's process.

A turn is an ordinary request for the history and the new tokens, and the prefix cache finds the history's KV. So a
session survives a restart, an eviction or an update, which cost it only a recomputation.
"""

import concurrent.futures
import contextlib
import reprlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache
from msgspec.structs import replace

from continuo.configs.errors import InvalidRequestError, SessionError
from continuo.engine.client.outputs import OutputQueue
from continuo.engine.client.request_handle import RequestHandle
from continuo.managers.messages import Request, TextPiece
from continuo.managers.outputs import Result
from continuo.managers.sampling_params import Params, given_values
from continuo.managers.turns import History, Turn, tools_of
from continuo.managers.validation import Fields

_REMEMBERED_ENDS = 65536
_LONGEST_ID = 256
_MOST_UNFINISHED_BYTES = 3  # of a character in UTF-8
_SWEEP_INTERVAL_S = 1.0


@dataclass(slots=True)
class SessionState:
    id: str
    timeout: float
    history: History = field(default_factory=History)
    turn: "TurnCall | None" = None  # the latest
    idle_since: float = field(default_factory=time.monotonic)

    @property
    def has_expired(self) -> bool:
        is_idle = not self.turn or self.turn.is_over
        return is_idle and 0 < self.timeout < time.monotonic() - self.idle_since


class _LoggingMailbox(OutputQueue):
    """The history must not depend on whether anybody reads the stream."""

    def __init__(self, note_end: Callable[[], None]) -> None:
        super().__init__()
        self.log: list[TextPiece] = []
        self._note_end = note_end

    def put(self, piece: TextPiece) -> None:
        self.log.append(piece)
        if piece.ending:
            self._note_end()  # first, so that a reader who sees the end finds the session free
        super().put(piece)


class TurnCall(RequestHandle):
    def __init__(self, client: Any, session: SessionState, prompt: Any, params: Params) -> None:
        super().__init__(client, [], [params])
        self.mailbox = self._logging = _LoggingMailbox(self._note_end)
        self._session, self._prompt, self._earlier = session, [] if prompt is None else prompt, session.turn
        self._over: concurrent.futures.Future[Any] = self._client.outputs.new_future()
        self._starting = threading.Lock()
        self._has_begun = False
        self._tools = frozenset[str]()
        self._refusal: BaseException | None = None

    @property
    def is_over(self) -> bool:
        return self._over.done()

    def start(self) -> None:
        """Its reader and `outcome` may both call it."""
        with self._starting:
            if not self._has_begun:
                self._has_begun = True
                try:
                    self._wait_for_earlier()
                    self._prompts = [Turn(self._prompt, self._session.history)]
                    super().start()
                except BaseException as error:
                    self._refusal = error
                    self._release()
        if self._refusal:
            raise self._refusal

    def abort(self) -> None:
        if not self._has_begun:  # an async stream that was never read leaves no trace
            self._release()
        super().abort()

    def stop(self) -> None:
        """Unlike `abort`, it keeps the prompt of a turn that has yet to start. It never blocks."""
        super().abort()

    def outcome(self) -> Result | None:
        """After `stop`. It blocks until the turn is over, and its reader gets the same output."""
        if not self.is_over:
            with contextlib.suppress(InvalidRequestError):
                self.start()
        self._over.result()
        if not (log := self._logging.log) or not log[-1].ending:
            return None
        collector = self._new_collector()
        self.export(collector.add(log), collector)
        collector.raise_any_failure()
        return collector.results[0]

    def settle(self) -> None:
        """If it has been aborted, waits for its last tokens."""
        if self.is_aborted and self._has_begun:
            concurrent.futures.wait([self._over])

    def _prepare(self) -> list[Request]:
        (request,) = super()._prepare()
        self._tools = self._session.history.tools | tools_of(self._prompt)
        text = replace(request.text, earlier_token_ids=tuple(request.prompt_token_ids[-_MOST_UNFINISHED_BYTES:]))
        return [replace(request, session=self._session.id, text=text)]

    def _wait_for_earlier(self) -> None:
        """Those were aborted, and their last tokens are on their way."""
        while self._earlier:
            self._earlier._over.result()
            self._earlier = self._earlier._earlier

    def _note_end(self) -> None:
        (request,), log = self.requests, self._logging.log
        if not self.is_over and log[-1].ending and not log[-1].ending.error:
            made = [piece.token_id for piece in log if piece.token_id is not None]
            self._session.history = History(request.prompt_token_ids + made, request.extras.images, self._tools)
        self._release()

    def _release(self) -> None:
        self._session.idle_since = time.monotonic()
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._over.set_result(None)


class Sessions:
    """Safe from several threads."""

    def __init__(self, connection: Any, settings: Any = None, can_expire: bool = True) -> None:
        self._client = connection
        self._settings = settings or connection.settings
        self._can_expire = can_expire if settings else not connection.is_in_lockstep
        self._new_id = connection.new_request_id if settings else connection.orchestrator.new_request_id
        self._open: dict[str, SessionState] = {}
        self._ended: LRUCache[str, str] = LRUCache(_REMEMBERED_ENDS)  # with how
        self._lock, self._swept_at = threading.RLock(), 0.0

    def __len__(self) -> int:
        return len(self._open)

    def open(self, session_id: str | None = None, timeout: Any = None) -> SessionState:
        settings = self._settings
        self._client.check_alive()
        given = Fields({"timeout": settings.session_timeout if timeout is None else timeout, "session_id": session_id})
        seconds = given.number("timeout", 0, 0, 1e9) * self._can_expire  # ranks' clocks would differ
        name = given.text("session_id", _LONGEST_ID) if session_id else self._new_id()
        with self._lock:
            self.sweep(at_once=len(self._open) >= settings.max_sessions or name in self._open)
            if name in self._open:
                raise SessionError(f"the session {reprlib.repr(name)} is open already", "session_exists")
            if len(self._open) >= settings.max_sessions:
                raise SessionError(
                    f"{len(self._open)} sessions are open (--max-sessions); end one", "too_many_sessions"
                )
            self._open[name] = SessionState(name, seconds)
            return self._open[name]

    def find(self, session_id: str) -> SessionState:
        if not isinstance(session_id, str):
            raise InvalidRequestError(f"a session's id is a string, not {type(session_id).__name__}", "session_id")
        with self._lock:
            self.sweep(at_once=session_id in self._open and self._open[session_id].has_expired)
            if session := self._open.get(session_id):
                return session
            shown = repr(str(session_id)[:_LONGEST_ID])
            if how := self._ended.get(session_id):
                raise SessionError(f"the session {shown} {how}", "session_ended")
            raise SessionError(f"there is no session {shown}", "session_not_found")

    def begin_turn(self, session_id: str, prompt: Any, params: Params, context: Any = None) -> TurnCall:
        if given_values(params).get("n", 1) != 1:
            raise InvalidRequestError("a session has one history, so n must be 1", "n")
        if "truncate_prompt_tokens" in given_values(params):
            raise InvalidRequestError("a session's history cannot be truncated", "truncate_prompt_tokens")
        with self._lock:
            session = self.find(session_id)
            if session.turn and not (session.turn.is_over or session.turn.is_aborted):
                message = f"the session {session_id!r} is busy with a turn; wait for it, or cancel it"
                raise SessionError(message, "session_busy")
            session.turn = TurnCall(context or self._client, session, prompt, params)
            return session.turn

    def cancel(self, session_id: str) -> Callable[[], Result | None]:
        """The function returned waits for the turn's output."""
        if turn := self.find(session_id).turn:
            turn.stop()
        return turn.outcome if turn else lambda: None

    def end(self, session_id: str) -> None:
        with self._lock:
            session = self.find(session_id)
            if session.turn:
                session.turn.abort()
            self._forget(session, "has ended")

    def sweep(self, at_once: bool = False) -> None:
        with self._lock:
            if at_once or time.monotonic() - self._swept_at > _SWEEP_INTERVAL_S:
                self._swept_at = time.monotonic()
                for session in [session for session in self._open.values() if session.has_expired]:
                    self._forget(session, f"has expired, after {session.timeout:g} s idle (--session-timeout)")

    def _forget(self, session: SessionState, how: str) -> None:
        del self._open[session.id]
        self._ended[session.id], session.turn = how, None
