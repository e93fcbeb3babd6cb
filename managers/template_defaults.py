"""Applies --default-chat-template-kwargs to a conversation. Whatever the request itself says comes first."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from continuo.managers.chat.conversation import Conversation
from continuo.managers.chat.thinking_switch import SWITCH_VARIABLES


def with_template_defaults(conversation: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    given = {} if conversation.chat_template_kwargs is None else conversation.chat_template_kwargs
    if not defaults or not isinstance(given, Mapping):  # the prompter refuses another type
        return conversation
    effort = conversation.reasoning_effort
    if conversation.thinks is not None or effort is not None:
        # A switch among the variables would override these two fields.
        if conversation.thinks and effort is None:
            effort = defaults.get("reasoning_effort")
        defaults = {name: value for name, value in defaults.items() if name not in SWITCH_VARIABLES}
    return dataclasses.replace(conversation, chat_template_kwargs={**defaults, **given}, reasoning_effort=effort)
