"""How each family of models writes tool calls and reasoning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """The syntax of one family's tool calls.

    Calls are written as `begin`, the calls with `between` between them, and `end`.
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
        """The format's tags, any of which may be a special token."""
        inner = (ARGUMENTS, CALL_ID) if self.before_arguments == ARGUMENTS else ()
        return (*self.openers, *self.closers, *inner)

    def write(self, calls: Sequence[tuple[str, object]]) -> str:
        """Returns the text of calls, each of which is a name and its arguments."""
        written = (
            f"{self.before_name}{name}{self.before_arguments}{json.dumps(arguments, ensure_ascii=False)}"
            + self.after_arguments
            for name, arguments in calls
        )
        return self.begin + self.between.join(written) + self.end


ARGUMENTS = "[ARGS]"
CALL_ID = "[CALL_ID]"
_MISTRAL = "[TOOL_CALLS]"
TOOL_FORMATS = {
    "hermes": ToolFormat(
        openers=("<tool_call>",),
        begin="<tool_call>\n",
        between="\n</tool_call>\n<tool_call>\n",
        end="\n</tool_call>",
        closers=("</tool_call>",),
    ),
    "llama3_json": ToolFormat(
        openers=("<|python_tag|>",),
        begin="",
        between="; ",
        end="",
        before_arguments='", "parameters": ',
        may_be_bare=True,
    ),
    "mistral": ToolFormat(openers=(_MISTRAL,), begin=f"{_MISTRAL}[", between=", ", end="]", id_length=9),
    "mistral_args": ToolFormat(
        openers=(_MISTRAL,),
        begin=_MISTRAL,
        between=_MISTRAL,
        end="",
        before_name="",
        before_arguments=ARGUMENTS,
        after_arguments="",
        id_length=9,
    ),
    "granite": ToolFormat(
        openers=("<|tool_call|>", "<tool_call>"),
        begin="<|tool_call|>[",
        between=", ",
        end="]",
        closers=("</tool_call>",),
    ),
}
_TOOL_SIGNS = {  # the first of these that a template contains tells its format
    ARGUMENTS: "mistral_args",
    _MISTRAL: "mistral",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "ipython": "llama3_json",
}
_TOOL_ALIASES = {"qwen": "hermes", "qwen25": "hermes", "llama3": "llama3_json"}
_REASONING_TAGS = {"think": ("<think>", "</think>"), "mistral": ("[THINK]", "[/THINK]")}


def tool_format_name(setting: str, template: str) -> str:
    """Returns the format that --tool-call-parser selects. A model whose template shows none is taught Hermes'."""
    found = next((name for sign, name in _TOOL_SIGNS.items() if sign in template), "hermes")
    if setting == "auto" or (setting, found) == ("mistral", "mistral_args"):
        return found
    return _TOOL_ALIASES.get(setting, setting)


def reasoning_tags(setting: str, template: str) -> tuple[str, str] | None:
    """Returns the opening and closing tags that --reasoning-parser selects, or None if the model does not reason."""
    if setting == "auto":
        return next((tags for tags in _REASONING_TAGS.values() if any(tag in template for tag in tags)), None)
    if setting == "none":
        return None
    return _REASONING_TAGS.get(setting, _REASONING_TAGS["think"])
