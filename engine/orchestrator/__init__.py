"""Every socket, process and loop: receive, call a manager, send. The policy is in `managers.cluster`.

A child imports this package before it watches its parent, so nothing but the standard library is imported here.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from pathlib import Path

    from continuo.engine.orchestrator.calls import PendingCalls
    from continuo.managers.cluster.commands import Command
    from continuo.managers.cluster.events import EngineStatus
    from continuo.managers.control_messages import LoadModel
    from continuo.managers.vocabulary import Vocabulary


class Orchestrator(Protocol):
    """What the processes, inline and SPMD orchestrators offer to the rest of the caller's process."""

    calls: PendingCalls  # of the commands that have a `call_id`

    @property
    def status(self) -> EngineStatus:
        """The latest summary. It is immutable, so any thread may read it."""

    @property
    def folder(self) -> Path | None:
        """A private folder that the children remove even if this process is killed. None if there are no children."""

    def start(self, model: LoadModel, vocabulary: Vocabulary) -> int:
        """Loads the model. Returns the context length, or raises what stopped the load."""

    def send(self, command: Command) -> None:
        """Queues a command. It never blocks, and is safe from any thread and from a finaliser."""

    def new_request_id(self) -> str: ...

    def remove_if_killed(self, folder: Path) -> None:
        """Has any child that outlives this process remove the folder."""

    def processes(self) -> list[dict[str, Any]]:
        """Returns each child's `role` and `pid`, and on a cluster its `host`."""

    def close(self, failure: str | None = None) -> None:
        """Stops everything, and tells any other ranks of a `failure`. It is safe to repeat, and at any time."""
