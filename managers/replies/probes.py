"""Renders made-up conversations with a chat template, to see how it writes an assistant's turn."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from continuo.managers.replies.writer import Call

Message = dict[str, Any]
# It takes messages and the template's variables, and returns None if the template refuses them.
Render = Callable[[list[Message], Mapping[str, Any]], str | None]

QUESTION = "probe_question"
ANSWER = "probe_answer"
THOUGHT = "probe_thought"
NAMES = ("probe_tool_a", "probe_tool_b")
KEYS = ("probe_key_a", "probe_key_b", "probe_key_c")
CALL_IDS = ("probeid0a", "probeid0b")  # Mistral's templates take nine letters and digits
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought")

_PROPERTIES = {key: {"type": "string", "description": "A value"} for key in KEYS}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for name in NAMES
]
_ASK: Message = {"role": "user", "content": QUESTION}
_THINKS = {"enable_thinking": True, "thinking": True}
_THINKS_NOT = {"enable_thinking": False, "thinking": False}


class Probes:
    """Each method returns the text after the user's question, or None if the template refuses the conversation."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._variables: dict[str, Any] = {"tools": TOOLS}
        if self.prompt() is None:
            self._variables = {}
        self.shows_tools = NAMES[0] in (render([_ASK], self._variables) or "")
        self.takes_arguments_as_text = False
        self.takes_reasoning_as_part = False
        self._no_content: str | None = ""
        self._default_variables = self._variables
        self._find_thinking_mode()
        self._find_call_shape()

    def prompt(self) -> str | None:
        return self._after_question([], self._variables | {"add_generation_prompt": True})

    def prompts(self) -> list[str]:
        """Returns the generation prompts with thinking on, off, and as it is by default."""
        modes = (self._variables, self._default_variables | _THINKS_NOT, self._default_variables)
        found = (self._after_question([], variables | {"add_generation_prompt": True}) for variables in modes)
        return [text for text in found if text is not None]

    def turn(self, content: str = "", thought: str = "", calls: Sequence[Call] = ()) -> str | None:
        message: Message = {"role": "assistant", "content": content or self._no_content}
        if calls:
            message["tool_calls"] = [self._call(index, *call) for index, call in enumerate(calls)]
        if thought and self.takes_reasoning_as_part:
            message["content"] = with_reasoning_part(content, thought)
        elif thought:
            message |= dict.fromkeys(REASONING_FIELDS, thought)
        variables = self._variables | {"add_generation_prompt": False}
        text = self._after_question([message], variables)
        if text is None and not thought:  # one template wants the field in every turn
            return self._after_question([message | {"reasoning_content": ""}], variables)
        return text

    def _call(self, index: int, name: str, arguments: dict[str, Any]) -> Message:
        given = json.dumps(arguments, ensure_ascii=False) if self.takes_arguments_as_text else arguments
        return {"id": CALL_IDS[index], "type": "function", "function": {"name": name, "arguments": given}}

    def _after_question(self, later: list[Message], variables: Mapping[str, Any]) -> str | None:
        _, question, rest = (self._render([_ASK, *later], variables) or "").rpartition(QUESTION)
        return rest if question else None

    def _find_thinking_mode(self) -> None:
        """Sets the variables, and the place in a message, with which the template shows reasoning."""
        for as_part in (False, True):
            for mode in (_THINKS, _THINKS | {"reasoning_effort": "high"}):
                self._variables = self._default_variables | mode
                self.takes_reasoning_as_part = as_part
                turns = (self.turn(ANSWER, THOUGHT), self.turn("", THOUGHT, [(NAMES[0], {})]))
                # A template that knows no parts prints the list itself.
                if any(THOUGHT in text and not (as_part and "type" in text) for text in filter(None, turns)):
                    return
        self._variables = self._default_variables | _THINKS
        self.takes_reasoning_as_part = False

    def _find_call_shape(self) -> None:
        """Sets the form of a message with which the template shows a call's arguments."""
        for self._no_content in ("", None):
            for self.takes_arguments_as_text in (False, True):
                if KEYS[0] in (self.turn(calls=[(NAMES[0], {KEYS[0]: "a"})]) or ""):
                    return
        self._no_content = ""
        self.takes_arguments_as_text = False


def with_reasoning_part(content: str, thought: str) -> list[Message]:
    """Returns an assistant's content as Mistral's templates take it with reasoning."""
    text = [{"type": "text", "text": content}] if content else []
    return [{"type": "thinking", "thinking": thought}, *text]
