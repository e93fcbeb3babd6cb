"""Each API's way to ask for reasoning, which every route that takes a conversation understands."""

from typing import Any

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import HONOURED, Fates, no_effect, refused
from continuo.entrypoints.protocols.bodies import Json, TextBody, check_fields, without_nulls
from continuo.entrypoints.protocols.fields import with_fate
from continuo.managers.sampling_params import set_once

REASONING_FIELDS: Fates = {
    **with_fate("effort enabled max_tokens exclude context", HONOURED),
    **with_fate("summary generate_summary", no_effect("the reasoning itself is returned")),
    "mode": refused(unless=("standard",)),
    "experimental": refused(unless=({},)),
}
THINKING_FIELDS: Fates = {
    **with_fate("type budget_tokens display effort", HONOURED),
    "block_binding": no_effect("any thinking block may be sent back"),
}
_THINKS = {"enabled": True, "adaptive": True, "between_tools": False, "disabled": False}


class ReasoningBody(TextBody, kw_only=True):
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning: dict[str, Any] | None = None
    thinking: dict[str, Any] | None = None
    verbosity: str | None = None
    include_reasoning: bool = True

    @property
    def shows_reasoning(self) -> bool:
        is_omitted = (self.thinking or {}).get("display") == "omitted" or (self.reasoning or {}).get("exclude")
        return self.include_reasoning and not is_omitted

    def reasoning_options(self) -> Json:
        """Returns the fields of a `Conversation` that are about reasoning and the template's variables.

        `chat_template_kwargs` overrides what the other fields imply.
        """
        reasoning = self.reasoning or {}
        thinking = self.thinking or {}
        check_fields(reasoning, REASONING_FIELDS, "reasoning")
        check_fields(thinking, THINKING_FIELDS, "thinking")
        thinks = reasoning.get("enabled")
        if not isinstance(thinks, bool | None):
            raise InvalidRequestError("reasoning.enabled must be true or false", "reasoning")
        if thinking:
            kind = thinking.get("type") or "enabled"
            if not isinstance(kind, str) or kind not in _THINKS:
                raise InvalidRequestError(f"thinking.type must be one of {', '.join(_THINKS)}", "thinking")
            thinks = _THINKS[kind]
        variables: Json = {"verbosity": self.verbosity}
        context = reasoning.get("context")
        if context in ("all_turns", "current_turn"):
            variables["preserve_thinking"] = context == "all_turns"
        return {
            "reasoning_effort": thinking.get("effort") or reasoning.get("effort") or self.reasoning_effort,
            "thinks": thinks,
            "chat_template_kwargs": without_nulls(variables) | self.chat_template_kwargs,
        }

    def set_budget(self, params: Json) -> None:
        """Puts the thinking budget into `params`, from whichever field gives it."""
        set_once(params, "thinking_token_budget", (self.thinking or {}).get("budget_tokens"), "thinking.budget_tokens")
        set_once(params, "thinking_token_budget", (self.reasoning or {}).get("max_tokens"), "reasoning.max_tokens")

    def with_wanted_reasoning(self, messages: list[Any]) -> list[Any]:
        """Drops the reasoning from before the last user message, if `reasoning.context` says so."""
        if (self.reasoning or {}).get("context") != "current_turn":
            return messages
        start = last_user_index(messages)
        return [*map(without_reasoning, messages[:start]), *messages[start:]]


def last_user_index(messages: list[Any]) -> int:
    """Returns the index of the last user message, or 0 if there is none."""
    for index in reversed(range(len(messages))):
        if isinstance(messages[index], dict) and messages[index].get("role") == "user":
            return index
    return 0


def without_reasoning(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {
        name: value for name, value in message.items() if name not in ("reasoning", "reasoning_content", "thinking")
    }
