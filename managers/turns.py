"""Builds the prompt of a session's turn, which goes on from the tokens before it."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.managers.chat.conversation import Conversation
from continuo.managers.chat.marks import Marks
from continuo.managers.chat.tools import Tool, Toolbox, toolbox
from continuo.managers.messages import Image

if TYPE_CHECKING:  # it brings in Jinja, which a start-up imports later
    from continuo.managers.prompt_format import PromptFormat

_PROBED_TOOL = "probe7f3a"


class History(NamedTuple):
    """What a session's finished turns have left."""

    token_ids: Sequence[int] = ()
    images: tuple[Image, ...] = ()
    tools: frozenset[str] = frozenset()  # those that chat turns have shown to the model, as JSON


class Turn(NamedTuple):
    prompt: Any  # nothing in it has been checked yet
    history: History = History()


def after_a_reply(conversation: Conversation, marks: Marks) -> Conversation:
    """Puts two dummy messages before a later turn. The real ones are tokens already, and are never rendered again."""
    if not isinstance(conversation.messages, list | tuple):
        return conversation
    roles = _roles(conversation)
    if "system" in roles or "developer" in roles:
        raise InvalidRequestError("only a session's first turn can have a system message", "messages")
    earlier = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": marks.last_reply}]
    return dataclasses.replace(conversation, messages=[*earlier, *conversation.messages])


def ids_after_the_reply(
    text: str, history: History, encode: Callable[[str], list[int]], eos_token_ids: Sequence[int], marks: Marks
) -> list[int]:
    """Returns a later turn's new tokens. `text` is the rendering of what `after_a_reply` gave."""
    _, found, rest = text.partition(marks.last_reply)
    if not found:
        raise InvalidRequestError("this chat template drops earlier replies; give a session token ids", "messages")
    ids = encode(rest)
    if history.token_ids[-1] in eos_token_ids:  # the model closed its turn, so the template must not close it again
        for index, token_id in enumerate(ids[:2]):  # a space may come first
            if token_id in eos_token_ids:
                return ids[index + 1 :]
    return ids


def tools_of(prompt: Any) -> frozenset[str]:
    """Returns what a checked prompt adds to `History.tools`."""
    tools = toolbox(prompt) if isinstance(prompt, Conversation) else None
    return frozenset(map(_as_key, tools.offered if tools else ()))


def check_tools_are_shown(
    conversation: Conversation, tools: Toolbox | None, history: History, prompt_format: "PromptFormat"
) -> None:
    """Refuses a later turn's new tool, if the template would list it in the part of the prompt that is past."""
    if not tools:
        return
    new_names = [tool["function"]["name"] for tool in tools.offered if _as_key(tool) not in history.tools]
    if new_names and not history.tools:  # the caller may have written them into a plain prompt
        written = prompt_format.tokenizer.decode(list(history.token_ids))
        new_names = [name for name in new_names if name not in written]
    if new_names and not _lists_tools_late(conversation, prompt_format):
        cause = "this chat template lists tools at the start, so a session's first turn must have them all"
        raise InvalidRequestError(f"the tool {new_names[0]!r} is new or has changed, and {cause}", "tools")


def _as_key(tool: Tool) -> str:
    function = tool["function"]
    return json.dumps([function.get(field) for field in ("name", "description", "parameters")], sort_keys=True)


def _lists_tools_late(conversation: Conversation, prompt_format: "PromptFormat") -> bool:
    """Returns whether the template lists tools after the last reply: at the end, or before the latest user message."""
    prompter = prompt_format.prompter
    role = "user" if "user" in _roles(conversation) else "tool"
    message = {"role": role, "content": "Hi", "tool_call_id": "123456789"}
    tools = [{"type": "function", "function": {"name": _PROBED_TOOL}}]
    probe = dataclasses.replace(conversation, messages=[message], tools=tools, tool_choice=None)
    text = prompter.prompt(after_a_reply(probe, prompter.marks)).text
    _, _, after_the_reply = text.partition(prompter.marks.last_reply)
    return _PROBED_TOOL in after_the_reply


def _roles(conversation: Conversation) -> list[Any]:
    """Returns each message's role. In Python a message may be a mapping or an SDK's object."""
    return [
        message.get("role") if isinstance(message, Mapping) else getattr(message, "role", None)
        for message in conversation.messages
    ]
