"""Frames server-sent events, for every route that streams."""

import msgspec

from continuo.entrypoints.protocols.bodies import Json

MEDIA_TYPE = "text/event-stream; charset=utf-8"
DONE = b"data: [DONE]\n\n"  # how OpenAI's and SGLang's streams of text end
KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip


def frame(data: Json, name: str | None = None) -> bytes:
    """Returns one event. Encoded JSON has no line break, so one `data` line holds all of it."""
    event = b"data: %b\n\n" % msgspec.json.encode(data)
    if name is None:
        return event
    return b"event: %b\n%b" % (name.encode(), event)
