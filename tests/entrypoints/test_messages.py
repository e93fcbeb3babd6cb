"""/v1/messages, through the anthropic SDK."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.schemas import Dog
from support.templates import TOOLS

ASK = [{"role": "user", "content": "Weather?"}]
PLAIN = {"model": "agent", "thinking": {"type": "disabled"}}
SEEDED = {"extra_body": {"seed": 2}}
ANTHROPIC_TOOLS = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in TOOLS]
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
def messages(agent):
    with anthropic.Anthropic(base_url=str(agent.base_url), api_key="unused", max_retries=0) as client:
        yield client.messages


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def both_ways(messages, /, **options):
    """Returns the whole reply, once it has been checked against the streamed one."""
    options = PLAIN | SEEDED | options
    whole = Message.model_validate(messages.create(**options).model_dump())
    for event in messages.create(stream=True, **options):
        EVENT.validate_python(event.model_dump())
    with messages.stream(**options) as stream:
        streamed = stream.get_final_message()
    assert prompt_tokens(streamed.usage) == prompt_tokens(whole.usage)
    ids = {
        "id": True,
        "usage": {"input_tokens", "cache_read_input_tokens"},
        "content": {"__all__": {"id", "parsed_output"}},
    }
    assert streamed.model_dump(exclude=ids, exclude_none=True) == whole.model_dump(exclude=ids, exclude_none=True)
    return whole


def test_text_stop_sequences_and_counting(messages):
    prompt = {"messages": ASK, "system": "Be brief."}
    reply = both_ways(messages, max_tokens=30, **prompt)
    assert reply.stop_reason == "max_tokens"
    assert reply.usage.output_tokens == 30
    assert messages.count_tokens(**prompt, **PLAIN).input_tokens == prompt_tokens(reply.usage)
    text = reply.content[0].text
    stop = next(char for char in text[8:] if char.isalpha())
    stopped = both_ways(messages, max_tokens=30, stop_sequences=[stop], **prompt)
    assert stopped.content[0].text == text.partition(stop)[0]
    assert stopped.stop_reason == "stop_sequence"
    assert stopped.stop_sequence == stop


def test_a_tool_round_trip(messages, agent):
    asked = both_ways(messages, messages=ASK, tools=ANTHROPIC_TOOLS, tool_choice={"type": "any"}, max_tokens=600)
    assert {block.type for block in asked.content} == {"tool_use"}
    assert asked.stop_reason == "tool_use"
    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "Sunny"} for block in asked.content]
    history = [*ASK, {"role": "assistant", "content": asked.content}, {"role": "user", "content": results}]
    answer = both_ways(messages, messages=history, tools=ANTHROPIC_TOOLS, max_tokens=8)
    calls = [{"id": block.id, "function": {"name": block.name, "arguments": block.input}} for block in asked.content]
    same = [*ASK, {"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "content": "Sunny"}] * len(calls)]
    tools = [
        {"type": "function", "function": {"name": tool["name"], "parameters": tool["input_schema"]}}
        for tool in ANTHROPIC_TOOLS
    ]
    chat = {"messages": same, "tools": tools, "max_tokens": 8, "seed": 2, "reasoning_effort": "none"}
    expected = agent.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    assert answer.content[0].text == expected


def test_a_cut_call_still_has_an_object(messages):
    options = {"messages": ASK, "tools": ANTHROPIC_TOOLS, "tool_choice": {"type": "tool", "name": "get_weather"}}
    whole = both_ways(messages, max_tokens=200, **options)
    cut = both_ways(messages, max_tokens=whole.usage.output_tokens - 12, **options)
    assert cut.stop_reason == "max_tokens"
    assert cut.content[0].input.items() < whole.content[0].input.items()


def test_thinking_and_structured_output(messages, agent):
    closing = agent.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"][-1]
    options = {"messages": ASK, "max_tokens": 900, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    options["extra_body"] = {"seed": 2, "logit_bias": {closing: 2}}
    reply = messages.parse(model="agent", output_format=Dog, **options)
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.stop_reason == "end_turn"
    assert isinstance(reply.parsed_output, Dog)
    assert both_ways(messages, **options).content[0].thinking


def test_what_claude_code_sends(agent):
    def send(stamp):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"},
            {"type": "text", "text": "Be."},
        ]
        turns = [*ASK, {"role": "system", "content": "the lazy dog " * 20}, *ASK]
        tools = [*ANTHROPIC_TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
        body = {"system": system, "messages": turns, "tools": tools, "max_tokens": 32000, "stop_sequences": ["e"]}
        return agent.post("/v1/messages?beta=true", json=body | {"metadata": {"user_id": "u"}, "seed": 1}).json()

    assert send(1)["usage"]["input_tokens"] > 100
    assert send(22222)["usage"]["input_tokens"] <= 16  # the rest was cached


def test_a_final_assistant_turn_is_continued(messages, agent):
    turns = [*ASK, {"role": "assistant", "content": "It is"}]
    counted = agent.post("/tokenize", json={"messages": turns, "continue_final_message": True}).json()["count"]
    assert messages.count_tokens(model="agent", messages=turns).input_tokens == counted


def test_errors_have_anthropics_shape(messages):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for content, words in (([image], "takes only text"), ("the fox " * 900, "prompt is too long")):
        with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
            messages.create(messages=[{"role": "user", "content": content}], max_tokens=1, stream=True, **PLAIN)
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        assert refusal.value.request_id
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.count_tokens(model="other", messages=ASK)
