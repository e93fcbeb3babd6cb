"""The openai SDK and LangChain, on chat and text completions."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.checkpoints import EOS
from support.engines import random_prompt
from support.templates import TOOLS

ASK = [{"role": "user", "content": "Weather?"}]
PLAIN = {"model": "agent", "seed": 2, "reasoning_effort": "none"}


class Weather(pydantic.BaseModel):
    """Looks up a forecast."""

    city: Literal["Oslo", "Lima"]
    windy: bool


@pytest.fixture
def client(agent):
    with openai.OpenAI(base_url=str(agent.base_url.join("/v1")), api_key="unused", max_retries=0) as client:
        yield client


def test_a_tool_round_trip_whole_and_streamed(client, agent):
    options = {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "n": 6, **PLAIN}
    options["logit_bias"] = {EOS: 4}  # or the random model would make calls until its context is full
    reply = client.chat.completions.create(**options)
    ChatCompletion.model_validate(reply.model_dump())
    with client.chat.completions.stream(**options) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.model_dump())
        streamed = stream.get_final_completion()

    def calls(completion):
        calls_by_choice = (choice.message.tool_calls for choice in completion.choices)
        return [[(call.function.name, call.function.arguments) for call in calls] for calls in calls_by_choice]

    assert calls(streamed) == calls(reply)
    assert {(choice.finish_reason, choice.message.content) for choice in reply.choices} == {("tool_calls", None)}
    message = max((choice.message for choice in reply.choices), key=lambda candidate: len(candidate.tool_calls))
    assert len({call.id for call in message.tool_calls}) > 1
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in message.tool_calls]
    history = [*ASK, message.model_dump(), *results]
    answer = client.chat.completions.create(messages=history, tools=TOOLS, max_tokens=5, **PLAIN)
    counted = agent.post("/tokenize", json={"messages": history, "tools": TOOLS, **PLAIN}).json()
    assert counted["count"] == answer.usage.prompt_tokens
    assert answer.choices[0].message.content
    prompt = agent.post("/detokenize", json={"tokens": counted["tokens"]}).json()["prompt"]
    assert prompt.count("<tool_call>") == prompt.count("Sunny") == len(results)


def test_parse_and_its_stream(client):
    options = {"messages": ASK, "response_format": Weather, **PLAIN}
    parsed = client.chat.completions.parse(**options).choices[0].message.parsed
    with client.chat.completions.stream(**options) as stream:
        assert [event.parsed for event in stream if event.type == "content.done"] == [parsed]
    assert isinstance(parsed, Weather)
    tools = {"tools": [openai.pydantic_function_tool(Weather)], "tool_choice": "required"}
    (call, *_) = client.chat.completions.parse(messages=ASK, **tools, **PLAIN).choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    free = client.chat.completions.create(messages=ASK, response_format={"type": "json_object"}, max_tokens=1, **PLAIN)
    assert free.choices[0].message.content[0] == "{"
    assert free.choices[0].finish_reason == "length"


def test_reasoning_goes_out_under_both_names(client, agent):
    (closing,) = agent.post("/tokenize", json={"prompt": "</think>", "add_special_tokens": False}).json()["tokens"]
    options = {"messages": ASK, "response_format": Weather, "logit_bias": {closing: 2}}
    options |= PLAIN | {"reasoning_effort": "high"}
    reply = client.chat.completions.parse(**options)
    message = reply.choices[0].message
    assert message.parsed
    assert message.reasoning == message.reasoning_content != ""
    assert 0 < reply.usage.completion_tokens_details.reasoning_tokens < reply.usage.completion_tokens
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert streamed.reasoning == message.reasoning
    assert streamed.content == message.content


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(agent, uses_responses, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    server = {"base_url": str(agent.base_url.join("/v1")), "api_key": "unused", "use_responses_api": uses_responses}
    model = ChatOpenAI(model="agent", max_tokens=150, extra_body={"seed": 2}, reasoning_effort="none", **server)
    reply = model.invoke("Hi")
    assert reply.text == "".join(chunk.text for chunk in model.stream("Hi")) != ""
    assert reply.usage_metadata["output_tokens"] > 0
    calling = model.bind_tools([Weather], tool_choice="Weather")
    (call,) = (asked := calling.invoke("Weather?")).tool_calls
    first, *rest = calling.stream("Weather?")
    assert sum(rest, first).tool_calls[0]["args"] == call["args"] == Weather(**call["args"]).model_dump()
    history = [HumanMessage("Weather?"), asked, ToolMessage("Sunny", tool_call_id=call["id"])]
    assert model.bind_tools([Weather]).invoke(history).text
    assert isinstance(model.with_structured_output(Weather).invoke("Weather?"), Weather)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("max_tokens", "logprobs"), [(1, 1), (0, 1), (3, 0)])
def test_echo_scores_the_prompt(agent, max_tokens, logprobs, stream):
    prompts = [random_prompt(length, length, 300) for length in (1, 40)]
    body = {"prompt": prompts, "echo": True, "n": 2, "logprobs": logprobs, "max_tokens": max_tokens}
    body |= {"ignore_eos": True, "top_k": 1, "stream": stream, "prompt_logprobs": logprobs}
    reply = agent.post("/v1/completions", json=body)
    chunks = [json.loads(frame[6:]) for frame in reply.text.split("\n\n")[:-2]] if stream else [reply.json()]
    for index in range(4):
        parts = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        arrays = {name: [value for part in parts for value in part["logprobs"][name]] for name in parts[0]["logprobs"]}
        prompt = prompts[index // 2]
        assert [len(values) for values in arrays.values()] == [len(prompt) + max_tokens] * 4
        assert arrays["token_logprobs"][0] is None
        assert arrays["top_logprobs"][0] is None
        by_id = zip(prompt[1:], parts[0]["prompt_logprobs"][1:], strict=True)
        assert arrays["token_logprobs"][1 : len(prompt)] == [step[str(token)]["logprob"] for token, step in by_id]
        assert arrays["text_offset"] == sorted(arrays["text_offset"])


def test_echoed_text_and_its_offsets(client):
    text = "the fox</s> naïve"
    choice = client.completions.create(model="agent", prompt=text, echo=True, logprobs=0, max_tokens=0).choices[0]
    ends = [*choice.logprobs.text_offset[1:], None]
    pieces = [choice.text[start:end] for start, end in zip(choice.logprobs.text_offset, ends, strict=True)]
    assert choice.text == text
    assert pieces == ["", *choice.logprobs.tokens[1:]]
    assert choice.logprobs.tokens[0] == "<s>"
    plain, echoed = (
        client.completions.create(model="agent", prompt=text, echo=echo, seed=1).choices[0].text
        for echo in (False, True)
    )
    assert echoed == text + plain


def test_prompt_logprobs_in_chat_and_their_limit(agent, monkeypatch):
    body = {"messages": ASK, "prompt_logprobs": 1, "max_tokens": 1}
    reply = agent.post("/v1/chat/completions", json=body).json()
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    monkeypatch.setattr("continuo.entrypoints.protocols.reply.MAX_WHOLE_LOGPROBS", 10)
    assert agent.post("/v1/chat/completions", json=body | {"stream": True}).status_code == 400


def test_tokenize_counts_past_the_context_and_refuses_what_is_wrong(agent):
    text = "the fox 😀" * 400
    reply = agent.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert reply["count"] > reply["max_model_len"] == 1024
    assert reply["token_strs"][:2] == ["<s>", "the"]
    assert agent.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": f"<s>{text}"}
    for path, body in [("/tokenize", {}), ("/detokenize", {"tokens": [-1]}), ("/detokenize", {"tokens": "a"})]:
        assert agent.post(path, json=body).status_code == 400
