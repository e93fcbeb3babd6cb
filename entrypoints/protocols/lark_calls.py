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
from continuo.managers.outputs import Delta, FinishReason, Output, ToolCall
from continuo.managers.structured.constraints import Constraint, without_constraints


class LarkCall:
    """Rewrites one request as a request for the tool's input, and its deltas as the call."""

    def __init__(self, conversation: Conversation, function: Json, grammar: str) -> None:
        self._conversation = conversation
        self._function = function
        self._grammar = grammar
        self._begun: set[int] = set()  # the choices whose call has begun

    def conversation(self) -> Conversation:
        """Returns the conversation with an instruction to write only the tool's input.

        The instruction joins a user's message, where a tool's description cannot spell control tokens.
        """
        name = self._function["name"]
        instruction = f"Reply with nothing but the input for the tool {name}.\n\n{self._function['description']}"
        messages = [dict(own) if isinstance(own, dict) else own for own in self._conversation.messages]
        user_messages = [message for message in messages if isinstance(message, dict) and message.get("role") == "user"]
        if user_messages:
            content = user_messages[-1].get("content")
            parts = content if isinstance(content, list) else [content]
            user_messages[-1]["content"] = [*parts, instruction]
        else:
            messages.append({"role": "user", "content": instruction})
        return dataclasses.replace(self._conversation, messages=messages, tool_choice="none")

    def params(self, given: Json) -> Json:
        """Returns the parameters with the grammar in place of any format, since a forced call leaves no answer."""
        return without_constraints(given) | {"structured_outputs": Constraint("tools", {"grammar": self._grammar})}

    def as_call(self, delta: Delta) -> Delta:
        """Returns the delta with its text turned into a piece of the call."""
        has_begun = delta.index in self._begun
        if not (delta.text or delta.finish_reason == "stop" or (has_begun and delta.finish_reason)):
            return delta
        arguments = json.dumps(delta.text, ensure_ascii=False)[1:-1]  # escaped, and without its quotes
        if delta.finish_reason:
            arguments += '"}'
        if has_begun:
            piece = ToolCall(0, None, None, arguments)
        else:
            piece = self._call(delta.request_id, delta.index, '{"input": "' + arguments)
        self._begun.add(delta.index)
        return replace(delta, text="", tool_calls=(piece,), finish_reason=_after_a_call(delta.finish_reason))

    def as_whole_call(self, output: Output, request_id: str) -> Output:
        """Returns the output with its text turned into the call."""
        if not output.text and output.finish_reason != "stop":
            return output
        call = self._call(request_id, output.index, json.dumps({"input": output.text}, ensure_ascii=False))
        return replace(output, text="", tool_calls=[call], finish_reason=_after_a_call(output.finish_reason))

    def _call(self, request_id: str, index: int, arguments: str) -> ToolCall:
        return ToolCall(0, f"call_{request_id[:20]}{index:04}", self._function["name"], arguments)


def _after_a_call(reason: FinishReason | None) -> FinishReason | None:
    return "tool_calls" if reason == "stop" else reason


def forced_lark_call(conversation: Conversation, tools: FlatTools) -> LarkCall | None:
    """Returns a `LarkCall` if the request forces a call of a tool that has a Lark grammar."""
    if conversation.tool_choice == "auto" or not any(tool.lark_grammar for tool in tools.declared.values()):
        return None
    box = toolbox(conversation)
    if not box or not box.is_required:
        return None
    for function in box.callable:
        if function["name"] in tools.declared and (grammar := tools.declared[function["name"]].lark_grammar):
            if len(box.callable) > 1:
                message = (
                    f"the Lark grammar of {function['name']!r} is enforced only if tool_choice names that one tool"
                )
                raise InvalidRequestError(message, "tool_choice", "unsupported_parameter")
            return LarkCall(conversation, function, grammar)
    return None
