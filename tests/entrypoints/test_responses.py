"""/v1/responses, through the openai SDK."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.schemas import Dog
from support.templates import TOOLS

PLAIN = {"model": "agent", "extra_body": {"seed": 2}, "reasoning": {"effort": "none"}}
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture
def responses(agent):
    with openai.OpenAI(base_url=str(agent.base_url.join("/v1")), api_key="unused", max_retries=0) as client:
        yield client.responses


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def both_ways(responses, **options):
    """Returns the whole reply, once it has been checked against the streamed one."""
    whole = Response.model_validate(responses.create(**options).model_dump(by_alias=True))
    stream = responses.create(stream=True, **options)
    events = [EVENT.validate_python(event.model_dump(by_alias=True)) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[0].type == "response.created"
    assert events[-1].type == f"response.{whole.status}"
    assert without_ids(events[-1].response) == without_ids(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for index, item in enumerate(whole.output):
        text = "".join(event.delta for event in events if hasattr(event, "delta") and event.output_index == index)
        assert text == (
            item.content[0].text if hasattr(item, "content") else getattr(item, "input", None) or item.arguments
        )
    return whole


def test_text_equals_chats(responses, agent):
    logprobs = {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    reply = both_ways(responses, input="Hi", instructions="Be brief.", max_output_tokens=16, **logprobs, **PLAIN)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    body = {"messages": messages, "seed": 2, "max_tokens": 16, "reasoning_effort": "none"}
    chat = agent.post("/v1/chat/completions", json=body).json()
    assert reply.output_text == chat["choices"][0]["message"]["content"]
    assert reply.usage.total_tokens == chat["usage"]["total_tokens"]
    assert reply.status == "incomplete"
    assert reply.incomplete_details.reason == "max_output_tokens"
    assert [len(entry.top_logprobs) for entry in reply.output[0].content[0].logprobs] == [2] * 16


def test_reasoning_and_structured_text(responses, agent):
    closing = agent.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"][-1]
    options = PLAIN | {"input": "Hi", "reasoning": {"effort": "low"}}
    options["extra_body"] = {"seed": 7, "logit_bias": {closing: 2}}
    parsed = responses.parse(text_format=Dog, **options)
    with responses.stream(text_format=Dog, **options) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert isinstance(parsed.output_parsed, Dog)
    reply = both_ways(responses, text=parsed.text.model_dump(by_alias=True), **options)
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert reply.usage.output_tokens_details.reasoning_tokens > 0


def test_a_tool_round_trip_by_id_and_by_history(responses):
    asked = both_ways(responses, input="Weather?", tools=FLAT_TOOLS, tool_choice="required", **PLAIN)
    assert {item.type for item in asked.output} == {"function_call"}
    results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Sunny"} for item in asked.output]
    options = {"tools": FLAT_TOOLS, "max_output_tokens": 8, **PLAIN}
    by_id = responses.create(input=results, previous_response_id=asked.id, **options)
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]}, *asked.output, *results]
    by_history = responses.create(input=history, **options)
    assert by_id.output_text == by_history.output_text
    assert by_id.usage.input_tokens == by_history.usage.input_tokens
    counted = responses.input_tokens.count(input=[*history, {"type": "web_search_call"}], tools=FLAT_TOOLS, **PLAIN)
    assert counted.input_tokens == by_id.usage.input_tokens
    assert by_id.usage.input_tokens > asked.usage.input_tokens + 10


def test_what_codex_sends(responses):
    groups = [{"type": "namespace", "name": name, "description": "", "tools": FLAT_TOOLS[:1]} for name in ("a", "b")]
    tools = [{"type": "web_search"}, *groups, {"type": "custom", "name": "patch"}]
    options = {"input": [{"role": "developer", "content": "Go"}], "tools": tools, "store": False, **PLAIN}
    choice = {"type": "function", "name": "get_weather", "namespace": "b"}
    (call,) = responses.create(tool_choice=choice, include=["reasoning.encrypted_content"], **options).output
    assert call.name == "get_weather"
    assert call.namespace == "b"
    assert list(json.loads(call.arguments)) == ["city", "days"]
    (call,) = both_ways(responses, tool_choice={"type": "custom", "name": "patch"}, **options).output
    assert call.type == "custom_tool_call"
    assert call.name == "patch"


def test_the_store_is_bounded_and_says_so(responses):
    options = {"input": "the fox " * 200, "max_output_tokens": 1, **PLAIN}
    first = responses.create(**options)
    unstored = responses.create(store=False, **options)
    assert responses.retrieve(first.id) == first
    latest = [responses.create(**options) for _ in range(25)][-1]
    responses.delete(latest.id)
    for gone in (first, unstored, latest):
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
    with pytest.raises(openai.BadRequestError, match="--response-store-bytes") as refusal:
        responses.create(previous_response_id=first.id, **options)
    assert refusal.value.code == "previous_response_not_found"


@pytest.mark.parametrize(
    "fields",
    [
        {"input": []},
        {"input": [{"type": "item_reference", "id": "x"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
        {"background": True},
        {"tools": [{"type": "function"}]},
        {"tools": [{"type": "web_search"}], "tool_choice": "required"},
        {"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
    ],
)
def test_refusals(agent, fields):
    assert agent.post("/v1/responses", json={"input": "Hi", "stream": True} | fields).status_code == 400


def test_a_lone_surrogate_is_not_sent_back(agent):
    tool = {"type": "function", "name": "f", "description": "cut \ud83d", "strict": True}
    body = {"input": "\ud83d", "instructions": "\ud83d", "tools": [tool], "max_output_tokens": 1}
    assert agent.post("/v1/responses", content=json.dumps(body)).json()["instructions"] == "\ufffd"
