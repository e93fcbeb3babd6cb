"""Varied JSON schemas, for the tests and the benchmark."""

import enum
from typing import Annotated, Literal

import pydantic


class Colour(enum.Enum):
    RED = "red"
    TEAL = "teal"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    is_good: bool


class Owner(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=12)
    colour: Colour
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] | None


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    Owner.model_json_schema(),
    closed(email={"type": "string", "format": "email", "maxLength": 30}, day={"type": "string", "format": "date"}),
    closed(id={"type": "string", "format": "uuid"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    closed(price={"type": "number", "minimum": -5, "exclusiveMaximum": 5}, step={"type": "integer", "multipleOf": 7}),
    closed(**{'naïve "key"': {"enum": ["日本語", None, 1.5, {"a": []}]}, "note": {"type": "string"}}),
    {"type": "array", "prefixItems": [{"type": "boolean"}], "items": {"const": "x"}, "minItems": 2, "maxItems": 5},
    {"$ref": "#/$defs/n", "$defs": {"n": closed(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/n"}]})}},
    {"allOf": [{"type": "string", "minLength": 3}, {"maxLength": 6}]},
    {"type": "object", "additionalProperties": {"type": "integer"}, "maxProperties": 2},
    {},
]
