"""The names of requests in progress and of sessions. Each belongs to the client that made it."""

import functools
import reprlib
from collections.abc import Callable

from continuo.configs.errors import InvalidRequestError, SessionError
from continuo.engine.client.sessions import Sessions
from continuo.entrypoints.protocols.backend import Generation


class RequestNames:
    """The names that /abort_request can find: each reply's id, and the `rid`s that clients chose."""

    def __init__(self) -> None:
        self._aborts: dict[tuple[bytes, str], list[Callable[[], None]]] = {}  # by owner and name

    def claim(self, owner: bytes, generation: Generation, rids: list[str]) -> list[str]:
        """Registers a generation, and returns the names to release. `rids` is empty, or has one for each prompt."""
        for rid in rids:
            if (owner, rid) in self._aborts:
                raise InvalidRequestError(f"the rid {reprlib.repr(rid)} is that of a request in progress", "rid")
        self._aborts[owner, generation.request_id] = [generation.abort]
        for index, rid in enumerate(rids):
            self._aborts.setdefault((owner, rid), []).append(functools.partial(generation.abort_prompt, index))
        return [generation.request_id, *rids]

    def release(self, owner: bytes, names: list[str]) -> None:
        for name in names:
            self._aborts.pop((owner, name), None)

    def abort(self, owner: bytes, rid: str, is_admin: bool) -> bool:
        """Aborts the owner's request of that name, or for an admin anyone's. Returns whether there was one."""
        without_prefix = rid.replace("_", "-").rpartition("-")[2]  # such as chatcmpl- or resp_
        names = (rid, without_prefix)
        keys = [(owner, name) for name in names if (owner, name) in self._aborts][:1]
        if is_admin and not keys:
            keys = [(holder, name) for holder, name in self._aborts if name in names]
        for key in keys:
            for abort in self._aborts[key]:
                abort()
        return bool(keys)


class SessionOwners:
    """Remembers which client opened each session."""

    def __init__(self) -> None:
        self._owners: dict[str, bytes] = {}

    def add(self, owner: bytes, session_id: str, sessions: Sessions) -> None:
        if len(self._owners) > 2 * len(sessions) + 64:  # nothing reports a session's expiry, so prune now and then
            self._owners = {name: holder for name, holder in self._owners.items() if _is_open(name, sessions)}
        self._owners[session_id] = owner

    def check(self, owner: bytes, session_id: str) -> None:
        """Refuses another client's session as if it did not exist."""
        if self._owners.get(session_id, owner) != owner:
            raise SessionError(f"there is no session {session_id!r}", "session_not_found")


def _is_open(session_id: str, sessions: Sessions) -> bool:
    try:
        sessions.find(session_id)
    except SessionError:
        return False
    return True
