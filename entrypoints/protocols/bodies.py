"""Reads request bodies. Sampling fields pass through untouched, to the validator that every entrypoint shares."""

import json
import re
from typing import Any, ClassVar, TypeVar

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.limits import MAX_JSON_DEPTH
from continuo.managers.sampling_params import ALIASES, PARAM_NAMES, SamplingParams

Json = dict[str, Any]
Unsupported = dict[str, tuple[Any, ...]]  # fields that would change the answer, with the values that ask for nothing

_NOWHERE: Unsupported = {
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "suffix": ("",),
    "use_beam_search": (False,),
    "web_search_options": (),
}


class Body(msgspec.Struct, kw_only=True):
    unsupported: ClassVar[Unsupported] = {}
    model: str = ""
    stream: bool = False


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_json(data: str | bytearray, what: str) -> Json:
    too_deep = InvalidRequestError(f"{what} has JSON that is nested more than {MAX_JSON_DEPTH} levels deep")
    try:
        parsed = json.loads(data)  # msgspec's parser refuses lone surrogates, which real clients send
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise InvalidRequestError(f"{what} must be a JSON object")
    containers = data.count("[") + data.count("{") if isinstance(data, str) else data.count(b"[") + data.count(b"{")
    if containers > MAX_JSON_DEPTH and _is_deeper_than(parsed, MAX_JSON_DEPTH):
        raise too_deep
    return parsed


def _is_deeper_than(value: Any, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        members = (member for outer in level for member in (outer.values() if type(outer) is dict else outer))
        level = [member for member in members if type(member) in (dict, list)]
    return bool(level)


def parse_body(parsed: Json, kind: type[AnyBody], strict: bool = True) -> tuple[AnyBody, Json]:
    """The protocol's own fields, and the sampling parameters. Null means unset, and unknown fields are ignored."""
    given = without_nulls(parsed)
    unsupported = {name: own for name, own in _NOWHERE.items() if name not in kind.__struct_fields__} | kind.unsupported
    for name in sorted(unsupported.keys() & given.keys()):
        if given[name] not in unsupported[name]:
            raise InvalidRequestError(f"{name} is not supported", name, "unsupported_parameter")
    own = {name: given.pop(name) for name in kind.__struct_fields__ if name in given}
    own |= given if kind.__struct_config__.forbid_unknown_fields else {}
    try:
        body = msgspec.convert(own, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError) as error:
        field = re.search(r"(?:`\$\.|field `)(\w+)", str(error))
        raise InvalidRequestError(str(error), field[1] if field else None) from None
    return body, {name: given[name] for name in (*PARAM_NAMES, *ALIASES) if name in given}


def without_nulls(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def openapi_body(kind: type[Body], samples: bool = True) -> Json:
    """The route's entry in the OpenAPI document."""
    schemas = msgspec.json.schema_components([kind, SamplingParams])[1]
    fields = schemas[kind.__name__]["properties"]
    fields = {name: schemas[own["$ref"].rpartition("/")[2]] if "$ref" in own else own for name, own in fields.items()}
    schema = schemas[kind.__name__] | {
        "properties": (schemas["SamplingParams"]["properties"] if samples else {}) | fields
    }
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
