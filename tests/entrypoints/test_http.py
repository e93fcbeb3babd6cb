"""The server, through the real `openai` client and through raw HTTP."""

import asyncio
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from continuo import AsyncEngine
from continuo.entrypoints.http.server import Server
from support.checkpoints import VOCAB_SIZE, byte_level_tokenizer
from support.engines import assert_drained, random_prompt, stats, wait_until
from support.servers import address, catalog_around, raw_request, serving

NAME = "org/tiny"
HI = [{"role": "user", "content": "Hi"}]
SEEDED = {"max_tokens": 20, "seed": 3}
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def served(tiny):
    engine = AsyncEngine(tiny, served_model_name=NAME, async_scheduling=True)
    yield engine
    asyncio.run(engine.close())


@pytest.fixture(scope="module")
def url(served):
    with serving(served) as url:
        yield url


@pytest.fixture
def http(url, served):
    with httpx.Client(base_url=url, timeout=60) as http:
        yield http
        assert_drained(served)
        assert http.post(COMPLETIONS, json={"prompt": "the", "max_tokens": 1}).status_code == 200


@pytest.fixture
def client(url, http):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def events(response):
    *chunks, done = (event.removeprefix("data: ") for event in response.text.strip().split("\n\n"))
    assert response.headers["content-type"].split(";")[0] == "text/event-stream"
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def test_models_health_and_the_openapi_document(client, http):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(NAME, 1024)]
    assert client.models.retrieve(NAME).id == NAME
    assert http.get("/health").status_code == 200
    schema = http.get("/openapi.json").json()["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]
    assert {"messages", "top_k"} <= schema["schema"]["properties"].keys()


def test_completions_equal_the_offline_engines(client, engine):
    prompts = ["the fox", "a stream"]
    outputs = [output for result in engine.generate(prompts, SEEDED | {"n": 2}) for output in result.outputs]
    reply = client.completions.create(model=NAME, prompt=prompts, n=2, **SEEDED)
    Completion.model_validate(reply.model_dump())
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (index, output.text, output.finish_reason) for index, output in enumerate(outputs)
    ]
    assert reply.usage.completion_tokens == sum(len(output.token_ids) for output in outputs)
    texts = [""] * 4
    for chunk in client.completions.create(model=NAME, prompt=prompts, n=2, stream=True, **SEEDED):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [output.text for output in outputs]


def test_chat_equals_the_offline_engines(client, engine):
    (expected,) = engine.chat(HI, SEEDED)
    reply = client.chat.completions.create(model=NAME, messages=HI, extra_body={"return_token_ids": True}, **SEEDED)
    ChatCompletion.model_validate(reply.model_dump())
    choice = reply.choices[0]
    assert choice.message.role == "assistant"
    assert choice.message.content == expected.text
    assert choice.prompt_token_ids == expected.prompt_token_ids
    assert choice.token_ids == expected.token_ids
    assert reply.usage.total_tokens == len(expected.prompt_token_ids) + len(expected.token_ids)
    with client.chat.completions.stream(model=NAME, messages=HI, **SEEDED) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == expected.text
    assert client.chat.completions.create(model=NAME, messages=[*HI, choice.message, *HI], max_tokens=1).choices


def test_the_shape_of_a_chat_stream(http):
    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True, **SEEDED}
    *chunks, usage = events(http.post(CHAT, json=body))
    assert len({ChatCompletionChunk.model_validate(chunk).id for chunk in [*chunks, usage]}) == 1
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {chunk["usage"] for chunk in chunks} == {None}
    assert usage["choices"] == []
    assert usage["usage"]["completion_tokens"] == 20

    body["stream_options"]["continuous_usage_stats"] = True
    counts = [chunk["usage"]["completion_tokens"] for chunk in events(http.post(CHAT, json=body))]
    assert counts[0] == 0
    assert counts[-1] == 20
    assert counts == sorted(counts)


def test_usage_reports_cached_tokens(client):
    def cached(**extra):
        reply = client.completions.create(model=NAME, prompt=random_prompt(40, 99), max_tokens=1, extra_body=extra)
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="another tenant")] == [0, 32, 0]


def test_logprobs_in_both_shapes(client, engine):
    params = SEEDED | {"temperature": 0.01, "top_p": 0.1}
    (expected,) = engine.chat(HI, params | {"logprobs": 5})
    wanted = [step[token].logprob for token, step in zip(expected.token_ids, expected.logprobs, strict=True)]
    options = {"model": NAME, "messages": HI, "logprobs": True, "top_logprobs": 5, **params}
    content = client.chat.completions.create(**options).choices[0].logprobs.content
    assert [entry.logprob for entry in content] == wanted
    assert {len(entry.top_logprobs) for entry in content} == {5}
    assert b"".join(bytes(entry.bytes) for entry in content).decode(errors="replace") == expected.text
    chunks = [chunk.choices[0].logprobs for chunk in client.chat.completions.create(stream=True, **options)]
    assert [entry for logprobs in chunks if logprobs for entry in logprobs.content] == content

    reply = client.completions.create(model=NAME, prompt=expected.prompt_token_ids, logprobs=0, **params)
    legacy = reply.choices[0].logprobs
    assert legacy.token_logprobs == wanted
    assert legacy.top_logprobs == [{token: value} for token, value in zip(legacy.tokens, wanted, strict=True)]


@pytest.mark.parametrize(("text", "offsets"), [(" fox", [0, 4, 8]), ("😀", [0, 0, 0])])
def test_text_offsets_count_whole_characters(client, text, offsets):
    ids = byte_level_tokenizer().encode(text, add_special_tokens=False).ids
    bias = {str(token): 100 - 15 * place for place, token in enumerate(ids)}  # each gives way once it has been used
    options = {"logit_bias": bias, "max_tokens": 3, "temperature": 0, "extra_body": {"repetition_penalty": 3}}
    assert (
        client.completions.create(model=NAME, prompt=[5], logprobs=0, **options).choices[0].logprobs.text_offset
        == offsets
    )


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, 16),
        ({"max_completion_tokens": 3}, 3),
        ({"max_completion_tokens": 3, "max_tokens": 9}, 3),
        ({"max_tokens": 32000}, 1023),
        ({"max_tokens": 2, "stop": None, "n": None, "stream": None, "tools": None, "user": "u", "novel": [1]}, 2),
        ({"max_tokens": 2, "tools": [], "tool_choice": "auto", "echo": False, "response_format": {"type": "text"}}, 2),
    ],
)
def test_what_real_clients_send(http, fields, tokens):
    reply = http.post(COMPLETIONS, json={"prompt": [5], "ignore_eos": True} | fields)
    assert reply.json()["usage"]["completion_tokens"] == tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": [5] * 1025}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [VOCAB_SIZE]}, "prompt"),
        (COMPLETIONS, {"logit_bias": {"\ud83d": 1}}, "logit_bias"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
        (COMPLETIONS, {"seed": 2**64}, "seed"),
        (COMPLETIONS, {"add_special_tokens": False}, "add_special_tokens"),
        (COMPLETIONS, {"suffix": "end"}, "suffix"),
        (COMPLETIONS, {"stream_options": 5}, "stream_options"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "long " * 2000}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "\ud83d"}]}]}, "messages"),
        (CHAT, {"logprobs": True, "top_logprobs": 10**6}, "top_logprobs"),
        (CHAT, {"response_format": {"type": "xml"}}, "response_format"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools"),
    ],
)
def test_a_refusal_is_a_400_in_openais_shape(http, path, fields, param, stream):
    reply = http.post(path, content=json.dumps({"prompt": "the", "messages": HI, "stream": stream} | fields))
    error = reply.json()["error"]
    assert reply.status_code == 400
    assert error["type"] == "invalid_request_error"
    assert error["param"] == param


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_a_body_that_is_not_a_json_object(http, body):
    reply = http.post(CHAT, content=body)
    assert reply.status_code == 400
    assert "JSON" in reply.json()["error"]["message"]


def test_the_client_sees_the_cause(client, http):
    with pytest.raises(openai.BadRequestError, match=r"1025 tokens.*1024 tokens") as refusal:
        client.completions.create(model=NAME, prompt=[5] * 1025, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match=NAME):
        client.chat.completions.create(model="other", messages=HI)
    assert http.get("/nowhere").json()["error"]["message"] == "Not Found"
    assert http.get(CHAT).status_code == 405


def test_lone_surrogates_are_served(http):
    def text(half):
        body = {"messages": [{"role": "user", "content": f"cut {half}"}], "stop": half * 9, half: 1, **SEEDED}
        return http.post(CHAT, content=json.dumps(body)).json()["choices"][0]["message"]["content"]

    assert text("\ud83d") == text("\ufffd")


async def pass_through(request, call_next):
    return await call_next(request)


@pytest.fixture(scope="module")
def narrow(tiny):
    """Requests are sure to queue here."""
    engine = AsyncEngine(tiny, async_scheduling=True, max_num_seqs=8)
    yield engine
    asyncio.run(engine.close())


@pytest.mark.parametrize("middleware", [None, pass_through])
def test_disconnects_abort(narrow, middleware):
    before = stats(narrow).generated_tokens
    with serving(narrow, middleware) as url:
        held = []
        for i in range(300):
            body = {
                "prompt": random_prompt(1 + i % 4 * 40, i),
                "max_tokens": 900,
                "ignore_eos": True,
                "stream": i % 2 == 0,
                "n": 1 + i % 3,
            }
            connection = socket.create_connection(address(url))
            connection.sendall(raw_request(body)[: 90 if i % 25 == 0 else None])
            if i % 5 < 2:
                connection.close()  # while it is being submitted
            else:
                held.append(connection)
        wait_until(lambda: stats(narrow).waiting and stats(narrow).generated_tokens > before)
        for connection in held:  # mid-stream, mid-prompt or still queued
            connection.close()
        assert_drained(narrow)
    assert stats(narrow).generated_tokens - before < 600 * 900 / 10


def test_a_burst_beside_a_client_that_stops_reading(url, http):
    async def one(i):
        reader, writer = await asyncio.open_connection(*address(url))
        writer.write(raw_request({"prompt": [4 + i % 300], "max_tokens": 8, "ignore_eos": True}))
        reply = await reader.readuntil(b"}}}")
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])

    async def burst():
        return await asyncio.gather(*map(one, range(1100)))

    with socket.create_connection(address(url)) as stalled:
        stalled.sendall(raw_request({"prompt": "the", "stream": True, "ignore_eos": True, "n": 16, "logprobs": 20}))
        replies = asyncio.run(burst())
    assert len({reply["id"] for reply in replies}) == 1100
    assert {reply["usage"]["completion_tokens"] for reply in replies} == {8}


def test_health_answers_while_a_prompt_is_tokenised(served, url, http, monkeypatch):
    manager = served.client.tokenizer
    entered = threading.Event()
    released = threading.Event()
    prepare = manager.prepare

    def slow_prepare(*given):
        entered.set()
        released.wait(30)
        return prepare(*given)

    monkeypatch.setattr(manager, "prepare", slow_prepare)
    with ThreadPoolExecutor() as pool:
        huge = pool.submit(httpx.post, url + COMPLETIONS, json={"prompt": "the lazy dog " * 400_000}, timeout=120)
        assert entered.wait(30)
        assert http.get("/health", timeout=10).status_code == 200
        released.set()
    assert huge.result().json()["error"]["code"] == "context_length_exceeded"


def test_an_idle_connection_outlives_uvicorns_default(served):
    assert Server(catalog_around(served)).config.timeout_keep_alive == 120


def test_requests_that_outlast_the_grace_period_get_a_proper_error(tiny):
    engine = AsyncEngine(tiny, orchestrator="inline", shutdown_timeout=0.1)
    body = {"prompt": "the", "ignore_eos": True, "max_tokens": 1000, "n": 300}
    with ThreadPoolExecutor() as pool, serving(engine, drains=True) as url:
        whole, streamed = (
            pool.submit(httpx.post, url + COMPLETIONS, json=body | {"stream": stream}, timeout=60)
            for stream in (False, True)
        )
        wait_until(lambda: engine.client.sequence_counts()["routed"] == 600)
    asyncio.run(engine.close())
    assert whole.result().status_code == 500
    assert whole.result().json() == events(streamed.result())[-1]
    assert "shut down" in whole.result().json()["error"]["message"]
