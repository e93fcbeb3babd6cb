"""Rearranges a conversation for a template that refuses it as it is."""

import itertools
from collections.abc import Iterator

from continuo.managers.chat.conversation import Message

_SYSTEM_ROLES = ("system", "developer")


def arrangements(messages: list[Message]) -> Iterator[list[Message]]:
    """Yields the messages as given, and then in ever plainer forms.

    A form changes each message where it stands, so that an earlier turn's prompt stays a prefix of the next.
    """
    yield messages
    for rearranged in (_with_one_system_turn, _completed, _alternating, _without_system_turn):
        messages = rearranged(messages)
        yield messages


def _with_one_system_turn(messages: list[Message]) -> list[Message]:
    """Joins the leading system messages, and makes any later one a user's."""
    leading = list(itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    rest = [own | {"role": "user"} if own["role"] in _SYSTEM_ROLES else own for own in messages[len(leading) :]]
    if not leading:
        return rest
    return [{"role": "system", "content": "\n\n".join(message["content"] for message in leading)}, *rest]


def _completed(messages: list[Message]) -> list[Message]:
    """Adds the fields that some templates need, and keeps a call's text and reasoning from standing side by side."""
    names = {str(call.get("id")): call["function"]["name"] for own in messages for call in own.get("tool_calls", ())}
    completed = []
    for message in messages:
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message = {"name": name} | message
        elif message["role"] == "assistant":
            message = {"reasoning_content": ""} | message
            if message.get("tool_calls") and message["reasoning_content"] and message["content"]:
                thought = f"{message['reasoning_content']}\n\n{message['content']}"
                message |= {"content": "", "reasoning": thought, "reasoning_content": thought}
        completed.append(message)
    return completed


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, and a user's message to a result before it. Earlier empty replies are left out."""
    joined: list[Message] = []
    for index, message in enumerate(messages):
        role = message["role"]
        is_empty_reply = role == "assistant" and not message["content"] and "tool_calls" not in message
        earlier = joined[-1] if joined else {"role": None}
        if is_empty_reply and index < len(messages) - 1:
            continue
        if (earlier["role"], role) in (("user", "user"), ("tool", "user")):
            joined[-1] = earlier | {"content": _both(earlier, message)}
        elif (earlier["role"], role) == ("assistant", "assistant") and "tool_calls" not in earlier:
            joined[-1] = earlier | message | {"content": _both(earlier, message)}
        else:
            joined.append(message)
    return joined


def _without_system_turn(messages: list[Message]) -> list[Message]:
    if not messages or messages[0]["role"] != "system":
        return messages
    return _alternating([messages[0] | {"role": "user"}, *messages[1:]])


def _both(first: Message, second: Message) -> str:
    return "\n\n".join(filter(None, [first["content"], second["content"]]))
