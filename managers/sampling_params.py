"""A request's parameters, as callers write them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from continuo.configs.errors import InvalidRequestError, unknown_name
from continuo.managers.structured.constraints import SPELLINGS, respell


@dataclass(kw_only=True, slots=True, init=False, repr=False)
class SamplingParams:
    """`None` means unset: the model's own default applies, and failing that the engine's.

    Values are checked when a request is made, because some limits depend on the model.
    """

    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_routed_experts: bool | Literal["ray"] | None = None
    allowed_token_ids: Sequence[int] | None = None
    structured_outputs: Any = None
    truncate_prompt_tokens: int | None = None
    priority: int | None = None
    cache_salt: str | None = None
    lora: str | None = None

    def __init__(self, **values: Any) -> None:
        given = given_values(values)
        for name in PARAM_NAMES:
            setattr(self, name, given.get(name))

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in given_values(self).items())})"


PARAM_NAMES = tuple(field.name for field in fields(SamplingParams))
ALIASES = ("max_new_tokens", *SPELLINGS)
Params = SamplingParams | Mapping[str, Any] | None


def given_values(params: Params) -> dict[str, Any]:
    """The parameters that are set, by their own names."""
    if isinstance(params, SamplingParams):
        params = {name: getattr(params, name) for name in PARAM_NAMES}
    elif not isinstance(params, Mapping | None):
        raise InvalidRequestError(f"sampling parameters must be SamplingParams or a dict, not {type(params).__name__}")
    values = dict(params or {})
    if (limit := values.pop("max_new_tokens", None)) is not None:
        if values.get("max_tokens") not in (None, limit):
            raise InvalidRequestError("max_tokens and max_new_tokens disagree; give one of them", "max_tokens")
        values["max_tokens"] = limit
    respell(values)
    for name in values:
        if name not in PARAM_NAMES:
            raise InvalidRequestError(unknown_name("sampling parameter", name, PARAM_NAMES), str(name))
    return {name: value for name, value in values.items() if value is not None}
