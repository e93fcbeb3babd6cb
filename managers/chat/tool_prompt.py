"""Gets tools, earlier calls and their results into the prompt, whatever the template knows of them."""

import contextlib
import functools
import hashlib
import json
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.managers.chat.conversation import Conversation, Message
from continuo.managers.chat.formats import ToolFormat
from continuo.managers.chat.template import ChatTemplate
from continuo.managers.chat.tools import Tool

_PROBE_NAME = "probe7f3a"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_QUESTION = {"role": "user", "content": "?"}


class ToolPrompt:
    """Adapts tools and calls to one template. It renders probes, once, to learn what that would drop or refuse."""

    def __init__(self, template: ChatTemplate, tool_format: ToolFormat) -> None:
        self._template = template
        self._format = tool_format

    def arrange(self, messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool] | None]:
        """Returns the messages and the tools to give the template. Tools that it would drop go in a system message."""
        if any(message.get("tool_calls") for message in messages):
            messages = self._with_history(messages)
        if not tools:
            return messages, None
        if self._shows_tools:
            # Templates print an unset description or schema, or fail on it.
            defaults = {"description": "", "parameters": _NO_PARAMETERS}
            return messages, [tool | {"function": _with_defaults(tool["function"], defaults)} for tool in tools]
        first, *rest = messages
        description = self._describe(tools)
        if first["role"] not in ("system", "developer"):
            return [{"role": "system", "content": description}, *messages], None
        return [first | {"content": f"{first['content']}\n\n{description}"}, *rest], None

    def _describe(self, tools: list[Tool]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._format.write([("function_name", {"parameter": "value"})])
        return f"You can call these functions:\n{listed}\n\nTo call one, reply in this form:\n{example}"

    def _with_history(self, messages: list[Message]) -> list[Message]:
        """Rewrites earlier calls and their results into a form that the template shows."""
        if length := self._format.id_length:
            messages = [_with_short_ids(message, length) for message in messages]
        if not self._shows_calls:
            messages = [self._calls_as_text(message) for message in messages]
        elif not self._shows_parallel_calls:
            messages = [part for message in messages for part in _split_calls(message)]
        return messages if self._shows_tools else _results_as_user_turns(messages)

    def _calls_as_text(self, message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        text = "\n".join(filter(None, [message["content"], self._format.write(calls) if calls else ""]))
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": text}

    @functools.cached_property
    def _shows_tools(self) -> bool:
        function = {"name": _PROBE_NAME, "description": "", "parameters": _NO_PARAMETERS}
        return self._shows([_QUESTION], [{"type": "function", "function": function}])

    @functools.cached_property
    def _shows_calls(self) -> bool:
        return self._shows_last_of([_PROBE_NAME])

    @functools.cached_property
    def _shows_parallel_calls(self) -> bool:
        return self._shows_last_of(["other", _PROBE_NAME])

    def _shows_last_of(self, names: list[str]) -> bool:
        """Returns whether the template shows the last of the calls in one message."""
        calls = [{"id": "123456789", "type": "function", "function": {"name": name, "arguments": {}}} for name in names]
        return self._shows([_QUESTION, {"role": "assistant", "content": "", "tool_calls": calls}], None)

    def _shows(self, messages: list[Any], tools: list[Tool] | None) -> bool:
        with contextlib.suppress(InvalidRequestError):
            return _PROBE_NAME in self._template.render(Conversation(messages), messages, tools).text
        return False


def _with_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return given | {key: value for key, value in defaults.items() if given.get(key) is None}


def _with_short_ids(message: Message, length: int) -> Message:
    """Hashes a message's call ids to `length` letters and digits, which is all that Mistral's templates accept."""

    def short(given: object) -> str:
        text = str(given)
        return text if len(text) == length and text.isalnum() else hashlib.sha256(text.encode()).hexdigest()[:length]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id"))}
    calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _split_calls(message: Message) -> list[Message]:
    """Returns one message for each of a message's calls."""
    calls = message.get("tool_calls", [])
    later = [{"role": message["role"], "content": "", "tool_calls": [call]} for call in calls[1:]]
    return [message | {"tool_calls": calls[:1]}, *later] if later else [message]


def _results_as_user_turns(messages: list[Message]) -> list[Message]:
    """Joins each run of tool results, and a user's message after it, into one user turn, so that roles alternate."""
    arranged: list[Message] = []
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
        if after_result and message["role"] in ("tool", "user"):
            arranged[-1]["content"] += f"\n{text}"
        else:
            arranged.append({"role": "user", "content": text} if is_result else message)
        after_result = is_result
    return arranged
