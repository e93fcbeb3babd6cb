"""The objects that vLLM's scripts pass to `LLM`, and the defaults that those scripts count on."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from continuo.managers.sampling_params import Params, SamplingParams, given_values

DEFAULT_MAX_TOKENS = 16
# In vLLM a `SamplingParams` is complete, so what it leaves out does not come from the model's generation config.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_ROOM_FOR_ALL = 2**31  # the engine clamps it to the rest of the context


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    cache_salt: NotRequired[str]


class RequestOutputKind(enum.Enum):
    """It shapes only a stream, and `LLM` returns whole results."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass
class StructuredOutputsParams:
    """A constraint on the output. Set one of the first five."""

    json: Any = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False  # there are no stop strings to include
    skip_special_tokens: bool = True


@dataclass(kw_only=True)
class PoolingParams:
    use_activation: bool | None = None  # for an embedding, that is its normalisation
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


def default_params(model_defaults: Mapping[str, Any]) -> SamplingParams:
    """Returns the parameters of a call that gives none: the model's, and failing those vLLM's."""
    names = (*_NEUTRAL, "max_tokens", "presence_penalty", "frequency_penalty")
    stated = {name: model_defaults[name] for name in names if name in model_defaults}
    return SamplingParams(**{**_NEUTRAL, "max_tokens": DEFAULT_MAX_TOKENS, **stated})


def with_vllms_defaults(params: Params) -> dict[str, Any]:
    """Returns the engine's parameters for a script's."""
    given = given_values(params)
    is_named = params.names_max_tokens if isinstance(params, SamplingParams) else "max_tokens" in (params or {})
    max_tokens = _ROOM_FOR_ALL if is_named else DEFAULT_MAX_TOKENS  # so max_tokens=None means no limit
    constraint = given.get("structured_outputs")
    if isinstance(constraint, StructuredOutputsParams):
        given["structured_outputs"] = set_fields(constraint)
    return {**_NEUTRAL, "max_tokens": max_tokens, **given}


def set_fields(params: StructuredOutputsParams | PoolingParams) -> dict[str, Any]:
    values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    return {name: value for name, value in values.items() if value is not None}
