"""Reads the keywords that `LLM`'s calls share."""

from collections.abc import Mapping
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import Fates, first_refusal, refused

_UNSET: tuple[Any, ...] = ({},)
_KEYWORDS: Fates = {
    "chat_template": refused("give it to LLM"),
    "chat_template_content_format": refused("the template decides", unless=("auto", "string")),
    "mm_processor_kwargs": refused("give it to LLM", unless=_UNSET),
    "media_io_kwargs": refused(unless=_UNSET),
}
_OPTIONAL_PROMPT_KEYS = ("multi_modal_data", "mm_processor_kwargs")
_TOKENIZATION_KEYS = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


def refuse_other_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuses vLLM's keywords that ask for something which a call cannot do, and any unknown one."""
    for name in keywords.keys() - _KEYWORDS.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    if refusal := first_refusal(keywords, _KEYWORDS, refused()):
        raise InvalidRequestError(refusal.message, refusal.name)


def for_each_prompt(name: str, value: Any, count: int) -> list[Any]:
    """Returns a list as it is, if it has an entry for each prompt, and repeats any other value."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"there are {count} prompts, and {name} has {len(value)} entries", name)
    return list(value)


def tokenization_options(given: Mapping[str, Any] | None, for_pooling: bool) -> dict[str, Any]:
    """Returns the engine's options for `tokenization_kwargs`. Generation has only the first of them."""
    known = _TOKENIZATION_KEYS if for_pooling else _TOKENIZATION_KEYS[:1]
    for name in (given or {}).keys() - set(known):
        message = f"{name} in tokenization_kwargs is not supported: this call takes {', '.join(known)}"
        raise InvalidRequestError(message, "tokenization_kwargs")
    return dict(given or {})


def split_salt(prompt: Any) -> tuple[Any, Any]:
    """Returns a prompt as the engine takes it, and its `cache_salt`, which is a parameter there."""
    if not isinstance(prompt, Mapping):
        return prompt, None
    rest = dict(prompt)
    salt = rest.pop("cache_salt", None)
    return _without_idle_keys(rest), salt


def _without_idle_keys(prompt: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the keys of vLLM's prompts that ask for nothing."""
    kept = {key: value for key, value in prompt.items() if key not in _OPTIONAL_PROMPT_KEYS or value}
    kept.pop("multi_modal_uuids", None)  # images are told apart by their contents
    if "prompt_token_ids" in kept:
        kept.pop("prompt", None)  # it only labels the result
    return kept


def text_or_ids(prompt: Any) -> Any:
    """Unwraps a `TextPrompt` or a `TokensPrompt` that has nothing else in it."""
    if isinstance(prompt, Mapping):
        prompt = _without_idle_keys(prompt)
    if isinstance(prompt, Mapping) and prompt.keys() in ({"prompt"}, {"prompt_token_ids"}):
        return next(iter(prompt.values()))
    return prompt
