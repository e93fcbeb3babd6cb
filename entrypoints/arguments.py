"""Tells one prompt from many, and pairs each with its parameters. The validator checks the contents."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Number
from typing import Any, Literal, TypedDict

from continuo.configs.errors import InvalidRequestError, unknown_name
from continuo.managers.chat.conversation import Conversation
from continuo.managers.sampling_params import Params, given_values

Prompt = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Running = Literal["drain", "abort"]  # what becomes of the requests that a change finds
Tags = str | Sequence[str] | None  # "weights" and "kv_cache"


class ChatOptions(TypedDict, total=False):
    """The keywords that go with chat messages. They mean what OpenAI's and vLLM's fields of those names do."""

    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    documents: Sequence[Mapping[str, Any]] | None
    reasoning_effort: str | None


def prompt_list(prompts: Any) -> list[Any]:
    """Returns one prompt or many as a list of prompts. A list of numbers is one prompt."""
    if hasattr(prompts, "tolist"):  # arrays and tensors
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts)
    if items and _is_message(items[0]):
        raise InvalidRequestError("these are chat messages, not prompts: use chat", "prompt")
    return [items] if items and isinstance(items[0], Number) else items


def conversation_list(messages: Any, options: ChatOptions) -> list[Conversation]:
    """Returns one list of messages, or a list of such lists, as conversations."""
    is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    message_lists = messages if is_batch else [messages]
    return [Conversation(message_list, **_known(options)) for message_list in message_lists]


def single_prompt(prompt: Any, options: ChatOptions) -> Any:
    """Returns chat messages as a `Conversation`, and any other prompt as it is. A list of prompts is refused."""
    if isinstance(prompt, list | tuple) and prompt and _is_message(prompt[0]):
        return Conversation(prompt, **_known(options))
    if any(_known(options).values()):
        raise InvalidRequestError("the chat keywords need chat messages, not a plain prompt", "prompt")
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple):
        raise InvalidRequestError("this takes one prompt, not a list of them", "prompt")
    return prompt


def params_list(params: Params | Sequence[Params], count: int) -> list[Params]:
    """Returns each prompt's parameters. They are copies, so a caller may change its object during the call."""
    if not isinstance(params, list | tuple):
        return [given_values(params)] * count  # type: ignore[arg-type]
    if len(params) != count:
        raise InvalidRequestError(f"there are {count} prompts but {len(params)} sets of sampling parameters")
    return [given_values(prompt_params) for prompt_params in params]


def _known(options: ChatOptions) -> ChatOptions:
    """Returns the options, after refusing any unknown keyword."""
    for name in options.keys() - ChatOptions.__optional_keys__:
        raise InvalidRequestError(unknown_name("keyword", name, ChatOptions.__optional_keys__), name)
    return options


def _is_message(item: Any) -> bool:
    return "role" in item if isinstance(item, Mapping) else hasattr(item, "role")
