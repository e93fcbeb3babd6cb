"""What goes into a controller, and what comes out: events and actions.

A controller is pure. Its `handle(events, now)` takes what happened in one turn of the front loop, and returns the
actions that the loop must carry out, in order. Children, calls and staged weights are named by integers, so a run can
be logged and replayed. A caller's command is an event too; each controller defines its commands.
"""

from typing import Any

import msgspec

from continuo.managers.messages import TextBatch


class ChildMessage(msgspec.Struct, frozen=True):
    """A child sent a message on its control link."""

    child: int
    message: Any


class TextReceived(msgspec.Struct, frozen=True):
    """A detokenizer sent a batch of text."""

    child: int
    batch: TextBatch


class ChildExited(msgspec.Struct, frozen=True):
    """A child has gone. This comes once for each child that started, even for one that `Kill` ended."""

    child: int
    how: int | str  # its exit code (negative for a signal), or words that follow "the process"


class SpawnFailed(msgspec.Struct, frozen=True):
    """A child could not be started."""

    child: int
    cause: str
    is_transient: bool = False  # descriptors are short, which passes as connections close


class Tick(msgspec.Struct, frozen=True):
    """Time has passed. It comes about ten times a second, and is the first event of all."""

    stopped: frozenset[int] = frozenset()  # children that a signal or a debugger has stopped
    unplaced: frozenset[int] = frozenset()  # children that wait for a machine of the cluster


class Spawn(msgspec.Struct, frozen=True):
    """Start a child. Messages may be sent to it at once."""

    child: int
    role: str  # which loop it runs
    name: str  # for the log and the list of processes
    replica: str = ""  # for a worker's rank, which the launcher may place on another machine
    rank: int = 0
    num_ranks: int = 1


class Send(msgspec.Struct, frozen=True):
    """Send a message to a child. It is dropped if the child has gone."""

    child: int
    message: msgspec.Struct


class Kill(msgspec.Struct, frozen=True):
    """Kill a child and close its links, so that no further message of its arrives."""

    child: int


class ReleasePlacement(msgspec.Struct, frozen=True):
    """Give a replica's room on the cluster back. It keeps that room through its restarts."""

    replica: str


class Resolve(msgspec.Struct, frozen=True):
    """Answer a caller who waits."""

    call_id: int
    result: Any  # an exception is raised in the caller


class Fatal(msgspec.Struct, frozen=True):
    """Stop for good. The loop kills every child and reports the error."""

    error: Exception


ChildEvent = ChildMessage | ChildExited | SpawnFailed
ProcessAction = Spawn | Send | Kill | ReleasePlacement
