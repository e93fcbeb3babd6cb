"""A session's turn: a prompt that goes on from the tokens before it."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.managers.chat.conversation import Conversation
from continuo.managers.messages import Image

_LAST_REPLY = f"REPLY{secrets.token_hex(12)}"


class History(NamedTuple):
    token_ids: Sequence[int] = ()
    images: tuple[Image, ...] = ()


class Turn(NamedTuple):
    prompt: Any  # nothing in it has been checked yet
    history: History = History()


def after_a_reply(conversation: Conversation) -> Conversation:
    """Earlier turns are tokens already, and are never rendered again. Two made-up ones stand in for them."""
    if not isinstance(conversation.messages, list | tuple):
        return conversation
    if any(isinstance(own, Mapping) and own.get("role") in ("system", "developer") for own in conversation.messages):
        raise InvalidRequestError("only a session's first turn can have a system message", "messages")
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _LAST_REPLY}]
    return dataclasses.replace(conversation, messages=[*earlier, *conversation.messages])


def ids_after_the_reply(
    text: str, history: History, encode: Callable[[str], list[int]], ends: Sequence[int]
) -> list[int]:
    """From the rendering of `after_a_reply`. `ends` has the tokens with which a model ends its own turn."""
    _, found, rest = text.partition(_LAST_REPLY)
    if not found:
        raise InvalidRequestError("this chat template drops earlier replies; give a session token ids", "messages")
    ids, last = encode(rest), history.token_ids[-1]
    closing = next((at for at, own in enumerate(ids[:2]) if own in ends), None)  # a space may come first
    return ids[closing + 1 :] if closing is not None and last in ends else ids
