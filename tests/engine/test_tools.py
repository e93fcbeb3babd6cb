"""Tool calls and reasoning from random models, which only a grammar can make say anything."""

import json
import re

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.checkpoints import EOS
from support.engines import inline
from support.templates import FAMILIES, TOOLS, family_checkpoint, tool

ASK = [{"role": "user", "content": "Weather?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
MANY = {"n": 12, "seed": 1, "max_tokens": 200}
SCHEMAS = {given["function"]["name"]: given["function"]["parameters"] for given in TOOLS}


@pytest.fixture(scope="module")
def engines(tmp_path_factory, tiny):
    built = {family: inline(family_checkpoint(tmp_path_factory.mktemp(family), family)) for family in FAMILIES}
    yield built | {"none": inline(tiny)}
    for engine in built.values():
        engine.close()


every_family = pytest.mark.parametrize("family", [*FAMILIES, "none"])


def assert_valid(calls):
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@every_family
def test_a_required_call_is_made_in_the_templates_format(engines, family):
    engine = engines[family]
    options = {"tools": TOOLS, "tool_choice": "required", **NO_THINKING}
    outputs = [output for output in engine.chat(ASK, MANY, **options)[0].outputs if output.finish_reason != "length"]
    assert {(output.finish_reason, output.text) for output in outputs} == {("tool_calls", "")}
    assert max(len(output.tool_calls) for output in outputs) > 1
    streamed = {}
    for delta in engine.stream(ASK, MANY, **options):
        for call in delta.tool_calls:
            streamed.setdefault(delta.index, {}).setdefault(call.index, [call.name, ""])[1] += call.arguments
    for output in outputs:
        assert_valid(output.tool_calls)
        assert list(streamed[output.index].values()) == [[call.name, call.arguments] for call in output.tool_calls]


@every_family
def test_a_named_call_and_a_single_one(engines, family):
    named = {"type": "function", "function": {"name": "get_time"}}
    (result,) = engines[family].chat(ASK, MANY, tools=TOOLS, tool_choice=named, **NO_THINKING)
    assert {tuple((c.name, "".join(c.arguments.split())) for c in output.tool_calls) for output in result.outputs} == {
        (("get_time", "{}"),)
    }
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, **NO_THINKING}
    assert {len(output.tool_calls) for output in engines[family].chat(ASK, MANY, **options)[0].outputs} == {1}


@every_family
def test_tools_calls_and_results_all_reach_the_prompt(engines, family):
    calls = [{"id": f"call_{name}", "type": "function", "function": {"name": name, "arguments": ""}} for name in "QZ"]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"result {i}"} for i, call in enumerate(calls)]
    history = [*ASK, {"role": "assistant", "content": None, "tool_calls": calls}, *results]
    engine = engines[family]
    prompt = engine.detokenize(engine.tokenize(history, tools=[tool("look_up\u00e9")]))
    assert [prompt.count(text) for text in ("look_up\u00e9", "Q", "Z", "result 0", "result 1")] == [1] * 5
    assert "look_up" not in engine.detokenize(engine.tokenize(ASK, tools=[tool("look_up")], tool_choice="none"))


def test_the_prompt_equals_transformers(engines):
    engine = engines["hermes"]
    tools = [given | {"function": given["function"] | {"description": "d"}} for given in TOOLS]
    oracle = AutoTokenizer.from_pretrained(engine.client.settings.model)
    expected = oracle.apply_chat_template(ASK, tools=tools, add_generation_prompt=True)["input_ids"]
    assert engine.chat(ASK, {"max_tokens": 1}, tools=tools)[0].prompt_token_ids == expected


@pytest.mark.parametrize("family", ["hermes", "llama3_json", "mistral", "granite"])
def test_a_strict_tool_is_enforced_once_the_model_begins_a_call(engines, family):
    engine = engines[family]
    tools = [given | {"function": given["function"] | {"strict": True}} for given in TOOLS]
    opener = engine.tokenize([*FAMILIES[family][1], *FAMILIES[family][2]][0])[-1]
    params = MANY | {"n": 24, "logit_bias": {opener: 3, EOS: 3}}
    outputs = engine.chat(ASK, params, tools=tools, **NO_THINKING)[0].outputs
    assert {(bool(output.text), output.finish_reason) for output in outputs} >= {(True, "stop"), (True, "tool_calls")}
    for output in outputs:
        assert_valid(output.tool_calls if output.finish_reason != "length" else [])


def test_a_cut_call_ends_with_length(engines):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    (whole,) = engines["mistral"].chat(ASK, {"seed": 1}, **options)
    (cut,) = engines["mistral"].chat(ASK, {"seed": 1, "max_tokens": len(whole.token_ids) - 8}, **options)
    assert cut.finish_reason == "length"
    assert whole.tool_calls[0].arguments.startswith(cut.tool_calls[0].arguments)


@pytest.mark.parametrize("thinking", [True, False, None])
def test_reasoning_starts_as_the_prompt_says_and_the_grammar_waits_for_it(engines, thinking):
    engine = engines["hermes"]
    opening, closing = engine.tokenize("<think></think>")[1:]
    params = MANY | {"guided_choice": ["yes", "no"], "logit_bias": {opening: 20, closing: 3}}
    (result,) = engine.chat(ASK, params, chat_template_kwargs={"enable_thinking": thinking})
    assert {(output.text, output.finish_reason) for output in result.outputs} <= {("yes", "stop"), ("no", "stop")}
    assert any(output.reasoning for output in result.outputs) == (thinking is not False)
    assert not any("think>" in output.reasoning for output in result.outputs)


def test_a_quoted_tag_does_not_open_reasoning(engines):
    (result,) = engines["hermes"].chat([{"role": "user", "content": "<think>"}], {"seed": 1, "max_tokens": 8})
    assert result.reasoning == ""
    assert result.text


def test_an_answer_in_a_schema_or_a_call(engines):
    params = MANY | {"guided_choice": ["none needed"]}
    outputs = engines["none"].chat(ASK, params, tools=TOOLS, parallel_tool_calls=False)[0].outputs
    assert {(output.text, output.finish_reason) for output in outputs} == {("none needed", "stop"), ("", "tool_calls")}


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(engines):
    unique = {"type": "array", "uniqueItems": True, "maxItems": 1, "items": {"type": "null"}}
    assert engines["none"].chat(ASK, tools=[tool("f", a=unique)], tool_choice="required")[0].tool_calls
    with pytest.raises(ValueError, match=r"tools cannot be enforced.*uniqueItems"):
        engines["none"].chat(ASK, tools=[tool("f", strict=True, a=unique)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [{"name": "f"}]}, r"tools\[0\] must be like"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}, "'absent', which is not in tools"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tool": TOOLS}, "did you mean 'tools'"),
    ],
)
def test_bad_tools(engines, options, message):
    with pytest.raises(ValueError, match=message):
        engines["none"].chat(ASK, **options)


CITY = {"properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"], "type": "object"}


@pytest.mark.parametrize(
    ("parameters", "keys"),
    [
        ({"properties": {"a": {"type": "str", "pattern": "^(?!x).$", "maxLength": 2}}, "required": ["a"]}, ["a"]),
        ({"$ref": "#/$defs/c", "$defs": {"c": CITY}}, ["city"]),
        ({"properties": {"in": CITY}, "required": ["in"]}, ["in", "city"]),
        ({"properties": {}, "allOf": [CITY]}, None),
        ({"properties": {}, "required": ["city"]}, None),
        ({"properties": {"a": {"$ref": "#/absent"}}}, None),
    ],
)
def test_parameters_as_agents_write_them(engine, parameters, keys):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    choice = {"type": "function", "function": {"name": "f"}}
    params = {"seed": 0, "max_tokens": 200}
    (result,) = engine.chat([{"role": "user", "content": "Hi"}], params, tools=tools, tool_choice=choice)
    (call,) = result.tool_calls
    assert call.name == "f"
    assert result.text == ""
    assert keys in (None, re.findall(r'"(\w+)"\s*:', call.arguments))


@pytest.mark.parametrize("optional", [{"type": "string", "pattern": "\\bx"}, {"maximum": 1.7976931348623157e308}])
def test_a_forced_call_keeps_the_rest_of_its_schema(engine, optional):
    parameters = {"type": "object", "properties": {"a": {"enum": ["x"]}, "b": optional}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    closes = {"seed": 0, "max_tokens": 200, "logit_bias": {engine.tokenize("}")[-1]: 100}}
    (result,) = engine.chat(ASK, closes, tools=tools, tool_choice={"type": "function", "function": {"name": "f"}})
    assert json.loads(result.tool_calls[0].arguments) == {"a": "x"}
