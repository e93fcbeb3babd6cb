"""Leaves the oldest turns out of a conversation that does not fit the context."""

import dataclasses
from collections.abc import Callable
from typing import Any

from continuo.managers.chat.conversation import Conversation
from continuo.managers.needs import Steps


def without_old_turns(conversation: Conversation, fits: Callable[[Conversation], Steps[bool]]) -> Steps[Conversation]:
    """Returns the longest end of a conversation that fits, or else the shortest. Its messages are plain objects.

    System messages stay, and so does the user's message that the rest answers. A call goes with its results.
    """
    if (yield from fits(conversation)):
        return conversation
    messages = conversation.messages
    roles = [message["role"] for message in messages]
    starts = [index for index, role in enumerate(roles) if role in ("user", "assistant")]

    def beginning_at(start: int) -> Conversation:
        question = max((index for index in range(start + 1) if roles[index] == "user"), default=-1)
        kept: list[Any] = [
            message
            for index, message in enumerate(messages)
            if index >= start or index == question or roles[index] in ("system", "developer")
        ]
        return dataclasses.replace(conversation, messages=kept)

    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if (yield from fits(beginning_at(starts[middle]))):
            high = middle
        else:
            low = middle + 1
    return beginning_at(starts[low]) if starts else conversation
