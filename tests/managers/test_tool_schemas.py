"""No schema keyword is dropped in silence, and a forced call loses only those that cannot be enforced."""

import json
import logging

import jsonschema
import pytest

from continuo.configs.errors import InvalidRequestError
from continuo.configs.tokenizer import TokenizerSpec
from continuo.engine.worker.grammars import GrammarCompiler
from continuo.managers.chat.conversation import Conversation
from support.checkpoints import EOS, TEMPLATE, byte_level_tokenizer
from support.prompting import Front, function_tool, user

DRAFTS = [getattr(jsonschema, name) for name in dir(jsonschema) if name.startswith("Draft") and "3" not in name]
FORCED = {"type": "function", "function": {"name": "f"}}
# For each keyword: a schema, and a value that only that keyword forbids.
VIOLATIONS = {
    "type": ({"type": "string"}, 1),
    "enum": ({"enum": [2]}, 1),
    "const": ({"const": 2}, 1),
    "minimum": ({"minimum": 2}, 1),
    "maximum": ({"maximum": 0}, 1),
    "exclusiveMinimum": ({"exclusiveMinimum": 1}, 1),
    "exclusiveMaximum": ({"exclusiveMaximum": 1}, 1),
    "multipleOf": ({"multipleOf": 2}, 1),
    "minLength": ({"minLength": 2}, "a"),
    "maxLength": ({"maxLength": 1}, "aa"),
    "pattern": ({"pattern": "^b"}, "a"),
    "format": ({"format": "json-pointer"}, "a"),
    "items": ({"items": {"const": 2}}, [1]),
    "prefixItems": ({"prefixItems": [{"const": 2}]}, [1]),
    "additionalItems": ({"items": [{}], "additionalItems": False}, [1, 1]),
    "unevaluatedItems": ({"unevaluatedItems": False}, [1]),
    "minItems": ({"minItems": 1}, []),
    "maxItems": ({"maxItems": 0}, [1]),
    "uniqueItems": ({"uniqueItems": True}, [1, 1]),
    "contains": ({"contains": {"const": 2}}, [1]),
    "properties": ({"properties": {"a": False}}, {"a": 1}),
    "patternProperties": ({"patternProperties": {"^a": False}}, {"a": 1}),
    "additionalProperties": ({"additionalProperties": False}, {"a": 1}),
    "unevaluatedProperties": ({"unevaluatedProperties": False}, {"a": 1}),
    "propertyNames": ({"propertyNames": {"const": "b"}}, {"a": 1}),
    "required": ({"required": ["a"]}, {}),
    "minProperties": ({"minProperties": 1}, {}),
    "maxProperties": ({"maxProperties": 0}, {"a": 1}),
    "dependencies": ({"dependencies": {"a": ["b"]}}, {"a": 1}),
    "dependentRequired": ({"dependentRequired": {"a": ["b"]}}, {"a": 1}),
    "dependentSchemas": ({"dependentSchemas": {"a": False}}, {"a": 1}),
    "allOf": ({"allOf": [{"const": 2}]}, 1),
    "anyOf": ({"anyOf": [{"const": 2}]}, 1),
    "oneOf": ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
    "not": ({"not": {"const": 1}}, 1),
    "if": ({"if": {"const": 1}, "then": False}, 1),
    "$ref": ({"$ref": "#"}, 1),
    "$dynamicRef": ({"$dynamicRef": "#"}, 1),
    "$recursiveRef": ({"$recursiveRef": "#"}, 1),
}


class Grammars:
    def __init__(self):
        tokenizer = byte_level_tokenizer()
        sizes = {"serialized": tokenizer.to_str(), "size": tokenizer.get_vocab_size()}
        self.front = Front(
            TokenizerSpec(**sizes, chat_template=TEMPLATE, special_tokens={"eos_token": "</s>"}), 1 << 16
        )
        self._compiler = GrammarCompiler(self.front.model)

    def for_call(self, parameters, **fields):
        tools = [function_tool("other"), function_tool(parameters=parameters, **fields)]
        return self.front.request(Conversation([user("Hi")], tools=tools, tool_choice=FORCED)).sampling.grammar

    def for_answer(self, **params):
        return self.front.request("Hi", **params).sampling.grammar

    def accepts(self, grammar, text):
        ids = [*self.front.tokenizer.encode(text, add_special_tokens=False).ids, EOS]
        return self._compiler.compile(grammar).result().deep_copy().validate_tokens(ids) == len(ids)

    def accepts_call(self, grammar, arguments):
        return self.accepts(grammar, f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>")


@pytest.fixture(scope="module")
def grammars():
    return Grammars()


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("continuo"), "propagate", True)
    return caplog


def with_optional(schema, **others):
    return {"type": "object", "properties": {"a": {"enum": ["x"]}, "secret": schema}, "required": ["a"], **others}


@pytest.mark.parametrize(
    ("schema", "skipped", "allowed", "forbidden"),
    [
        ({"type": "string", "pattern": "\\bx", "maxLength": 2}, "pattern", "y", "yyy"),
        ({"type": "number", "maximum": 1.7976931348623157e308, "minimum": 1}, "maximum", 2, 0),
        ({"type": "integer", "minimum": -(2**63), "maximum": 5}, "minimum", -1, 6),
        (
            {"type": "array", "items": {"pattern": "\\bx", "type": "string"}, "uniqueItems": True},
            "pattern, uniqueItems",
            ["y"],
            [1],
        ),
        ({"anyOf": [{"type": "null"}, {"$ref": "#/absent", "type": "string"}]}, "$ref", "y", 1),
        ({"$ref": "#/components/word"}, "pattern", "y", 1),
        (
            {"oneOf": [{"type": "string", "pattern": "\\bx"}, {"maxLength": 1, "type": "string"}]},
            "oneOf, pattern",
            "y",
            1,
        ),
        ({"type": "any", "enum": [1]}, "type", 1, 2),
        ({"type": "object", "properties": {"b": "text", "c": {"const": 1}}}, "properties", {"b": 1}, {"c": 2}),
    ],
)
def test_only_the_keyword_that_cannot_be_enforced_is_skipped(grammars, log, schema, skipped, allowed, forbidden):
    parameters = with_optional(schema, components={"word": {"type": "string", "pattern": "\\bx"}})
    grammar = grammars.for_call(parameters)
    for arguments in ({"a": "x"}, {"a": "x", "secret": allowed}):
        assert grammars.accepts_call(grammar, arguments)
    for arguments in ({}, {"a": "y"}, {"parameter": "value"}, {"a": "x", "b": 1}, {"a": "x", "secret": forbidden}):
        assert not grammars.accepts_call(grammar, arguments)
    assert grammars.for_call(parameters) == grammar
    assert set(log.messages) == {
        f"a call's grammar skips schema keywords that it cannot enforce: {skipped} in tools[1]"
    }
    with pytest.raises(InvalidRequestError, match=r"tools cannot be enforced"):
        grammars.for_call(parameters, strict=True)


def test_every_keyword_of_json_schema_has_a_violation_here():
    assert {keyword for draft in DRAFTS for keyword in draft.VALIDATORS} == VIOLATIONS.keys()


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
def test_each_keyword_is_enforced_or_named(grammars, log, draft):
    for keyword, (schema, value) in VIOLATIONS.items():
        parameters = with_optional(schema, **draft)
        arguments = {"a": "x", "secret": value}
        log.clear()
        assert not grammars.accepts_call(grammars.for_call(parameters), arguments) or keyword in log.text, keyword
        try:
            is_sound = not grammars.accepts(grammars.for_answer(guided_json=parameters), json.dumps(arguments))
        except InvalidRequestError as error:
            is_sound = keyword in str(error)
        assert is_sound, keyword


@pytest.mark.parametrize(
    "name", ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"]
)
def test_a_known_format_is_enforced(grammars, log, name):
    grammar = grammars.for_call(with_optional({"type": "string", "format": name}))
    assert grammars.accepts_call(grammar, {"a": "x"})
    assert not grammars.accepts_call(grammar, {"a": "x", "secret": "!"})
    assert not log.messages


@pytest.mark.parametrize(("bound", "outside"), [({"minimum": 2**53 + 1}, 2**53), ({"maximum": 2**53 + 3}, 2**53 + 4)])
def test_a_huge_bound_is_not_rounded_outwards(grammars, bound, outside):
    grammar = grammars.for_answer(guided_json={"type": "integer", **bound})
    assert grammars.accepts(grammar, str(2**53 + 2))
    assert not grammars.accepts(grammar, str(outside))


def test_a_huge_constant_is_found_behind_any_reference(grammars):
    with pytest.raises(InvalidRequestError, match="would be rounded"):
        grammars.for_answer(guided_json={"$ref": "#/components/a", "components": {"a": {"const": 2**53 + 1}}})


def test_options_beside_a_schema_are_honoured(grammars):
    schema = {"type": "object", "properties": {"a": {}}}
    closed = grammars.for_answer(structured_outputs={"json": schema, "disable_additional_properties": True})
    assert grammars.accepts(closed, '{"a": 1}')
    assert not grammars.accepts(closed, '{"b": 1}')
    spaced = grammars.for_answer(structured_outputs={"json": schema}, guided_whitespace_pattern="\t")
    assert grammars.accepts(spaced, '{"a":\t1}')
    assert not grammars.accepts(spaced, '{"a": 1}')
    with_object = grammars.for_answer(response_format={"type": "json_object", "schema": {"required": ["a"]}})
    assert grammars.accepts(with_object, '{"a": 1}')
    assert not grammars.accepts(with_object, "{}")
