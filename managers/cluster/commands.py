"""What a caller can ask of the cluster controller. A command with a `call_id` is answered by one `Resolve`."""

import msgspec


class Pause(msgspec.Struct, frozen=True):
    """Takes sequences out of their worker until `paused` is false again. They then go on where they stood."""

    sequence_ids: list[int]
    paused: bool


class CallRejected(msgspec.Struct, frozen=True):
    """A call failed before it became a command. Under SPMD the other ranks must not wait for it."""

    cause: str
