"""Reads request bodies. Sampling fields pass through untouched, to the validator that every entrypoint shares."""

import re
from typing import Any, TypeVar

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.managers.sampling_params import PARAM_NAMES, SamplingParams

# Fields that would change the answer and are not implemented, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "modalities": (["text"],),
    "prompt_logprobs": (),
    "regex": (),
    "response_format": ({"type": "text"},),
    "return_routed_experts": (False,),
    "structured_outputs": (),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "web_search_options": (),
}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    max_completion_tokens: int | None = None
    return_token_ids: bool = False


class CompletionBody(Body, kw_only=True):
    prompt: str | list[Any]


class ChatBody(Body, kw_only=True):
    messages: list[Any]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(parsed: dict[str, Any], kind: type[AnyBody]) -> tuple[AnyBody, dict[str, Any]]:
    """The protocol's own fields, and the sampling parameters. Null means unset, and unknown fields are ignored."""
    given = {name: value for name, value in parsed.items() if value is not None}
    unsupported = _UNSUPPORTED | {"add_special_tokens": (kind is CompletionBody,)}
    for name in sorted(unsupported.keys() & given.keys()):
        if given[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported", name, "unsupported_parameter")
    own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
    try:
        body = msgspec.convert(own, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise InvalidRequestError(str(error), field[1] if field else None) from None
    params = {name: given[name] for name in (*PARAM_NAMES, "max_new_tokens") if name in given}
    if body.max_completion_tokens is not None:
        params["max_tokens"] = body.max_completion_tokens
    return body, params


def openapi_body(kind: type[Body]) -> dict[str, Any]:
    """The route's entry in the OpenAPI document."""
    schemas = msgspec.json.schema_components([kind, SamplingParams])[1]
    schema = schemas[kind.__name__]
    fields = (
        schemas["SamplingParams"]["properties"] | schema["properties"] | {"stream_options": schemas["StreamOptions"]}
    )
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema | {"properties": fields}}}}
    }
