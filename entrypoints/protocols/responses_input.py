"""Reads the input and the tools of OpenAI's Responses API as a conversation's."""

from collections import Counter
from typing import Any, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.protocols.bodies import Json, without_nulls

_HOSTED_CALLS = ("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call")
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Declared(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool  # it takes one text, and the model sees it as a function of `input`


class FlatTools:
    """Functions by the names that the model sees. Tools that OpenAI hosts are skipped."""

    def __init__(self, tools: list[Json]) -> None:
        found = [pair for tool in tools for pair in _members(tool) if pair[0].get("type") in ("function", "custom")]
        if not all(isinstance(tool.get("name"), str) for tool, _ in found):
            raise InvalidRequestError("each function in tools needs a name", "tools")
        self._counts = Counter(tool["name"] for tool, _ in found)
        self.declared: dict[str, Declared] = {}
        self.functions: list[Json] = []
        for tool, namespace in found:
            name, is_custom = self.flat_name(tool["name"], namespace), tool["type"] == "custom"
            self.declared[name] = Declared(tool["name"], namespace, is_custom)
            parameters = _CUSTOM_PARAMETERS if is_custom else tool.get("parameters")
            function = {"name": name, "description": tool.get("description"), "parameters": parameters}
            function["strict"] = tool.get("strict") or None
            self.functions.append({"type": "function", "function": without_nulls(function)})

    def flat_name(self, name: Any, namespace: Any) -> Any:
        return f"{namespace}__{name}" if namespace and isinstance(name, str) and self._counts[name] > 1 else name

    def choice(self, given: str | Json) -> Any:
        match given:
            case {"type": "allowed_tools", "tools": list(tools), **rest}:
                allowed = [self.choice(tool) for tool in tools if isinstance(tool, dict) and "name" in tool]
                return {"allowed_tools": {"mode": rest.get("mode", "auto"), "tools": allowed}}
            case {"type": "function" | "custom", "name": name, **rest}:
                return {"type": "function", "function": {"name": self.flat_name(name, rest.get("namespace"))}}
        return given


def _members(tool: Json) -> list[tuple[Json, Any]]:
    match tool:
        case {"type": "namespace", "name": str(name), "tools": list(members)}:
            return [(member, name) for member in members if isinstance(member, dict)]
    return [(tool, None)]


def as_messages(items: list[Any], tools: FlatTools) -> list[Json]:
    """An assistant's reasoning, text and calls are items of their own here, and one message there."""
    messages: list[Json] = []

    def assistant(fresh: bool = False) -> Json:
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type") or "message" if isinstance(item, dict) else None:
            case "message" if item.get("role") == "assistant":
                assistant(fresh=bool(messages) and "content" in messages[-1])["content"] = item.get("content")
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "reasoning":
                if thought := _texts(item.get("content")) or _texts(item.get("summary")):
                    assistant(fresh=True)["reasoning"] = thought
            case "function_call" | "custom_tool_call":
                arguments = item.get("arguments") if item["type"] == "function_call" else {"input": item.get("input")}
                function = {"name": tools.flat_name(item.get("name"), item.get("namespace")), "arguments": arguments}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                assistant().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")})
            case kind if kind in _HOSTED_CALLS:
                pass
            case kind:
                raise InvalidRequestError(f"input item {index} is of type {kind!r}, which is not supported", "input")
    return messages


def _texts(parts: Any) -> str:
    found = [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return "\n".join(text for text in found if isinstance(text, str))
