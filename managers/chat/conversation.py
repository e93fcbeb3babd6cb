"""Checks chat messages and brings them to the plain form that templates expect."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.managers.chat.images import IMAGE_MARK
from continuo.managers.validation import well_formed

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Conversation:
    """A prompt made of chat messages. Nothing in it has been checked yet."""

    messages: Any
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None


def plain_data(value: Any, name: str) -> Any:
    """A copy in JSON's own types: a template is foreign code, and must not reach the caller's objects."""
    try:
        return json.loads(well_formed(json.dumps(value, ensure_ascii=False, default=_as_dict)))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} must be made of JSON values: {error}", name) from None


def _as_dict(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "model_dump"):  # such as a reply from the OpenAI client, sent back as history
        return value.model_dump()
    hint = ", and only a vision model takes images" * type(value).__module__.startswith("PIL.")
    raise TypeError(f"{type(value).__name__} is not one{hint}")


def plain_messages(messages: Any) -> list[Message]:
    plain = plain_data(messages, "messages")
    if not isinstance(plain, list) or not plain:
        raise InvalidRequestError("messages must be a list with at least one message", "messages")
    return [_plain_message(message, f"messages[{index}]") for index, message in enumerate(plain)]


def _plain_message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str) or not given["role"]:
        raise InvalidRequestError(f"{where} must be an object with a role and content", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    if "function_call" in message and not message.get("tool_calls"):  # OpenAI's older form
        message["tool_calls"] = [{"id": "call", "type": "function", "function": message.pop("function_call")}]
    if message["role"] == "function":
        message |= {"role": "tool", "tool_call_id": "call"}
    if "content" not in message and message["role"] != "assistant":
        raise InvalidRequestError(f"{where} has no content", "messages")
    message["content"] = _text_of(message.get("content", ""), where)
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])  # the name that templates read
    if not isinstance(calls := message.pop("tool_calls", []), list):
        raise InvalidRequestError(f"{where}.tool_calls must be a list", "messages")
    return message | {"tool_calls": [_plain_call(call, where) for call in calls]} if calls else message


def _plain_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequestError(f"each of {where}.tool_calls must have a function with a name", "messages")
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(TypeError, ValueError, RecursionError):  # the API sends text; templates want an object
        arguments = plain_data(json.loads(arguments), "messages")
    return {**call, "function": function | {"arguments": arguments}}


def _text_of(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequestError(f"{where}.content must be a string or a list of parts", "messages")
    texts = [_text_of_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
    gaps = ["" if IMAGE_MARK in pair else "\n" for pair in itertools.pairwise(texts)]
    return "".join(itertools.chain(*itertools.zip_longest(texts, gaps, fillvalue="")))


def _text_of_part(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else None
    if kind not in ("text", "input_text", "output_text", "refusal"):
        raise InvalidRequestError(f"{where} is of type {kind!r}, and this model takes only text", "messages")
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        raise InvalidRequestError(f"{where} has no text", "messages")
    return text
