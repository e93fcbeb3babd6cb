"""Brings plain messages into the shapes that one template reads, which probes find."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from continuo.managers.chat.conversation import Message
from continuo.managers.replies.probes import REASONING_FIELDS, Probes, Render, with_reasoning_part

_TEXT = "probe_text"
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}


class MessageShapes:
    def __init__(self, render: Render, template_words: Collection[str]) -> None:
        self._render = render
        self._reasoning_fields = [field for field in REASONING_FIELDS if field in template_words]
        self._roles_with_parts: set[str] = set()  # the template loops over their content
        for role in ("user", "system", "assistant", "tool"):
            if not self._shows(role, _TEXT) and self._shows(role, _text_parts(_TEXT)):
                self._roles_with_parts.add(role)
        self.probes = Probes(self.render_probe)

    def render_probe(self, messages: list[Message], variables: Mapping[str, Any]) -> str | None:
        return self._render(list(map(self._with_parts, messages)), variables)

    def shaped(self, message: Message) -> Message:
        if thought := message.get("reasoning_content"):
            message = dict.fromkeys(self._reasoning_fields, thought) | message
            if self.probes.takes_reasoning_as_part and isinstance(message["content"], str):
                message["content"] = with_reasoning_part(message["content"], thought)
        if self.probes.takes_arguments_as_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_arguments_as_text, message["tool_calls"]))}
        return self._with_parts(message)

    def _with_parts(self, message: Message) -> Message:
        role = message["role"].replace("developer", "system")
        if role in self._roles_with_parts and isinstance(message["content"], str):
            return message | {"content": _text_parts(message["content"])}
        return message

    def _shows(self, role: str, content: object) -> bool:
        """Returns whether the template shows this content as it is, and not as a list's text."""
        question = self._with_parts({"role": "user", "content": "?"})
        message = {"role": role, "content": content}
        call = self._with_parts({"role": "assistant", "content": "", "tool_calls": [_CALL]})
        messages = {
            "user": [message],
            "system": [message, question],
            "assistant": [question, message],
            "tool": [question, call, message | {"tool_call_id": _CALL["id"]}],
        }
        text = self._render(messages[role], {}) or ""
        return _TEXT in text and str(_text_parts(_TEXT)) not in text


def _text_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}]


def _with_arguments_as_text(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
