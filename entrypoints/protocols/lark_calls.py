"""A forced call of a custom tool whose input has a Lark grammar.

A model writes a call's input as a JSON string, whose escapes the grammar does not describe. So here it is asked for the
input alone, as an answer that the grammar constrains, and the answer is reported as the call.
"""

import dataclasses
import json

from msgspec.structs import replace

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.protocols.bodies import Json
from continuo.entrypoints.protocols.responses_tools import FlatTools
from continuo.managers.chat.conversation import Conversation
from continuo.managers.chat.tools import toolbox
from continuo.managers.outputs import Delta, ToolCall
from continuo.managers.structured.constraints import SPELLINGS, Constraint


class LarkCall:
    """Rewrites one request as a request for the tool's input, and its deltas as the call."""

    def __init__(self, conversation: Conversation, function: Json, grammar: str) -> None:
        self._conversation = conversation
        self._function = function
        self._grammar = grammar
        self._has_begun = False

    def conversation(self) -> Conversation:
        """Returns the conversation with an instruction to write only the tool's input.

        The instruction joins a user's message, where a tool's description cannot spell control tokens.
        """
        name = self._function["name"]
        instruction = f"Reply with nothing but the input for the tool {name}.\n\n{self._function['description']}"
        messages = [dict(message) for message in self._conversation.messages]
        user_messages = [message for message in messages if message["role"] == "user"]
        if user_messages:
            content = user_messages[-1]["content"]
            parts = content if isinstance(content, list) else [content]
            user_messages[-1]["content"] = [*parts, instruction]
        else:
            messages.append({"role": "user", "content": instruction})
        return dataclasses.replace(self._conversation, messages=messages, tool_choice="none")

    def params(self, given: Json) -> Json:
        """Returns the parameters with the grammar in place of any format, since a forced call leaves no answer."""
        others = {name: value for name, value in given.items() if name not in SPELLINGS}
        return others | {"structured_outputs": Constraint("tools", {"grammar": self._grammar})}

    def as_call(self, delta: Delta) -> Delta:
        """Returns the delta with its text turned into a piece of the call."""
        is_answer = delta.text or delta.finish_reason == "stop" or (self._has_begun and delta.finish_reason)
        if not is_answer:
            return delta
        arguments = json.dumps(delta.text, ensure_ascii=False)[1:-1]  # escaped, and without its quotes
        if delta.finish_reason:
            arguments += '"}'
        if self._has_begun:
            piece = ToolCall(0, None, None, arguments)
        else:
            piece = ToolCall(0, f"call_{delta.request_id[:24]}", self._function["name"], '{"input": "' + arguments)
        self._has_begun = True
        return replace(delta, text="", tool_calls=(piece,))


def forced_lark_call(conversation: Conversation, tools: FlatTools) -> LarkCall | None:
    """Returns a `LarkCall` if the request forces a call of a tool that has a Lark grammar."""
    if conversation.tool_choice == "auto" or not any(tool.lark_grammar for tool in tools.declared.values()):
        return None
    box = toolbox(conversation)
    if not box or not box.is_required:
        return None
    for function in box.callable:
        if grammar := tools.declared[function["name"]].lark_grammar:
            if len(box.callable) > 1:
                message = (
                    f"the Lark grammar of {function['name']!r} is enforced only if tool_choice names that one tool"
                )
                raise InvalidRequestError(message, "tool_choice", "unsupported_parameter")
            return LarkCall(conversation, function, grammar)
    return None
