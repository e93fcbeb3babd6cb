"""The names of requests in progress and of sessions. Each belongs to the client that made it."""

import functools
import reprlib
from collections.abc import Callable

from continuo.configs.errors import InvalidRequestError, SessionError
from continuo.engine.client.request_handle import RequestHandle
from continuo.engine.client.sessions import Sessions


class RequestNames:
    """What /abort_request can find: each reply's id, and the `rid`s that clients chose."""

    def __init__(self) -> None:
        self._aborts: dict[tuple[bytes, str], list[Callable[[], None]]] = {}  # by owner and name

    def claim(self, owner: bytes, call: RequestHandle, rids: list[str]) -> list[str]:
        """`rids` is empty, or has a name for each prompt. Returns the names to release."""
        for rid in rids:
            if (owner, rid) in self._aborts:
                raise InvalidRequestError(f"the rid {reprlib.repr(rid)} is that of a request in progress", "rid")
        self._aborts[owner, call.request_id] = [call.abort]
        for index, rid in enumerate(rids):
            self._aborts.setdefault((owner, rid), []).append(functools.partial(call.abort_prompt, index))
        return [call.request_id, *rids]

    def release(self, owner: bytes, names: list[str]) -> None:
        for name in names:
            self._aborts.pop((owner, name), None)

    def abort(self, owner: bytes, rid: str, is_admin: bool) -> bool:
        """Says whether there was such a request. An admin who has none of that name reaches other clients'."""
        names = (rid, rid.replace("_", "-").rpartition("-")[2])  # a reply's id may have a prefix
        keys = [(owner, name) for name in names if (owner, name) in self._aborts][:1]
        if is_admin and not keys:
            keys = [key for key in self._aborts if key[1] in names]
        for key in keys:
            for abort in self._aborts[key]:
                abort()
        return bool(keys)


class SessionOwners:
    def __init__(self) -> None:
        self._owners: dict[str, bytes] = {}

    def note(self, owner: bytes, session_id: str, sessions: Sessions) -> None:
        if len(self._owners) > 2 * len(sessions) + 64:  # sessions expire without a word
            self._owners = {name: holder for name, holder in self._owners.items() if _is_open(name, sessions)}
        self._owners[session_id] = owner

    def check(self, owner: bytes, session_id: str) -> None:
        """To any other client, a session does not exist."""
        if self._owners.get(session_id, owner) != owner:
            raise SessionError(f"there is no session {session_id!r}", "session_not_found")


def _is_open(session_id: str, sessions: Sessions) -> bool:
    try:
        sessions.find(session_id)
    except SessionError:
        return False
    return True
