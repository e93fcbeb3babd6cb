"""How each family of models writes tool calls and reasoning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `begin`, the calls with `between` between them, and `end`.

    A call is `before_name`, the name, `before_arguments`, the arguments and `after_arguments`.
    """

    openers: tuple[str, ...]  # any of these begins calls when the model is left to itself
    begin: str
    between: str
    end: str
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    closers: tuple[str, ...] = ()
    may_be_bare: bool = False  # a reply that begins with a call needs no opener
    id_length: int | None = None  # if the template accepts only ids of so many letters and digits

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.openers, *self.closers, *(ARGUMENTS, CALL_ID) * (self.before_arguments == ARGUMENTS))

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        written = (
            f"{self.before_name}{name}{self.before_arguments}{json.dumps(arguments, ensure_ascii=False)}"
            + self.after_arguments
            for name, arguments in calls
        )
        return self.begin + self.between.join(written) + self.end


ARGUMENTS, CALL_ID, _MISTRAL = "[ARGS]", "[CALL_ID]", "[TOOL_CALLS]"
TOOL_FORMATS = {
    "hermes": ToolFormat(
        ("<tool_call>",), "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", closers=("</tool_call>",)
    ),
    "llama3_json": ToolFormat(
        ("<|python_tag|>",), "", "; ", "", before_arguments='", "parameters": ', may_be_bare=True
    ),
    "mistral": ToolFormat((_MISTRAL,), f"{_MISTRAL}[", ", ", "]", id_length=9),
    "mistral_args": ToolFormat((_MISTRAL,), _MISTRAL, _MISTRAL, "", "", ARGUMENTS, "", id_length=9),
    "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), "<|tool_call|>[", ", ", "]", closers=("</tool_call>",)),
}
_TOOL_SIGNS = {
    ARGUMENTS: "mistral_args",
    _MISTRAL: "mistral",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "ipython": "llama3_json",
}
_TOOL_ALIASES = {"qwen": "hermes", "qwen25": "hermes", "llama3": "llama3_json"}
_REASONING_TAGS = {"think": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]")}


def tool_format_name(setting: str, template: str) -> str:
    """Hermes' format is the one to teach a model whose template shows none."""
    found = next((name for sign, name in _TOOL_SIGNS.items() if sign in template), "hermes")
    if setting == "auto" or (setting, found) == ("mistral", "mistral_args"):
        return found
    return _TOOL_ALIASES.get(setting, setting)


def reasoning_tags(setting: str, template: str) -> tuple[str, str] | None:
    if setting == "auto":
        return next((tags for tags in _REASONING_TAGS.values() if any(tag in template for tag in tags)), None)
    return None if setting == "none" else _REASONING_TAGS.get(setting, _REASONING_TAGS["think"])
