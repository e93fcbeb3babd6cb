"""The routes that an RL trainer uses."""

import base64
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save

from continuo import AsyncEngine
from continuo.engine.client.request_handle import RequestHandle
from support.checkpoints import make_checkpoint
from support.engines import inline, stats, wait_until
from support.families import CONFIGS
from support.hosts import RAY_ADDRESS, RayNode, on_separate_hosts
from support.servers import serving

SAMPLING = {"max_new_tokens": 6, "sampling_seed": 1, "ignore_eos": True}
OURS = {"max_tokens": 6, "seed": 1, "ignore_eos": True}
ALL_ROWS = {"return_logits": "all", "return_hidden_states": "all"}
ENDLESS = {"input_ids": [5], "sampling_params": SAMPLING | {"max_new_tokens": 1000, "n": 32}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mixtral"), "mixtral", **CONFIGS["mixtral"])


@pytest.fixture(scope="module")
def served(model):
    engine = AsyncEngine(model, orchestrator="inline", enable_admin=True, enable_return_routed_experts=True)
    with serving(engine) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield engine, client
    engine.client.close()


@pytest.fixture(scope="module")
def oracle(model):
    with inline(model, enable_return_routed_experts=True) as engine:
        yield engine


def generate(client, **body):
    reply = client.post("/generate", json={"sampling_params": SAMPLING} | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


def as_array(text):
    return np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)


def test_generate_has_sglangs_shape(served, oracle):
    _, client = served
    asks = {"logprobs": 2, "prompt_logprobs": 2, "return_routed_experts": True}
    (expected,) = oracle.generate([5, 6, 7], OURS | asks)
    body = {"input_ids": [5, 6, 7], "rid": "mine", "return_logprob": True, "logprob_start_len": 0}
    reply = generate(client, **body, top_logprobs_num=2, return_routed_experts=True)
    meta = reply["meta_info"]
    assert reply["text"] == expected.text
    assert reply["output_ids"] == expected.token_ids
    assert meta["id"] == "mine"
    pairs = zip(expected.token_ids, expected.logprobs, strict=True)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    assert meta["output_token_logprobs"] == [[step[token].logprob, token, None] for token, step in pairs]
    assert meta["input_token_logprobs"][:2] == [[None, 5, None], [expected.prompt_logprobs[1][6].logprob, 6, None]]
    assert [len(top) for top in meta["output_top_logprobs"]] == [2] * 6
    np.testing.assert_array_equal(as_array(meta["routed_experts"]), expected.routed_experts, strict=True)
    choice = client.post("/v1/completions", json={"prompt": [5, 6, 7], **OURS, **asks}).json()["choices"][0]
    assert choice["routed_experts"] == meta["routed_experts"]
    with client.stream("POST", "/generate", json={"sampling_params": SAMPLING, "stream": True} | body) as stream:
        *events, done = (line.removeprefix("data: ") for line in stream.iter_lines() if line)
    assert json.loads(events[-1])["text"] == expected.text
    assert done == "[DONE]"
    batch = generate(client, text=["the", "a"], sampling_params=[SAMPLING, SAMPLING | {"max_new_tokens": 2}])
    assert [result["meta_info"]["completion_tokens"] for result in batch] == [6, 2]


def events_of(client, path, body):
    with client.stream("POST", path, json=body | {"stream": True}) as stream:
        assert stream.status_code == 200
        return [json.loads(line.removeprefix("data: ")) for line in stream.iter_lines() if line.startswith("data: {")]


def test_generate_gives_hidden_states_in_sglangs_shape(served, oracle):
    _, client = served
    (expected,) = oracle.generate([5, 6, 7], OURS | ALL_ROWS)
    first, *later = expected.hidden_states.tolist()
    body = {"input_ids": [[5, 6, 7]] * 4, "return_hidden_states": [True, "last", "output", False]}
    every, last, output, neither = (reply["meta_info"] for reply in generate(client, **body, return_logprob=True))
    assert every["hidden_states"] == [[*expected.prompt_hidden_states.tolist(), first], *later]
    assert every["input_token_logprobs"] == []
    assert last["hidden_states"] == later[-1]
    assert output["hidden_states"] == [first, *later]
    assert "hidden_states" not in neither
    *earlier, final = events_of(client, "/generate", {"input_ids": [5, 6, 7], "sampling_params": SAMPLING | ALL_ROWS})
    assert not any("logits" in event["meta_info"] for event in earlier)
    assert final["meta_info"]["hidden_states"] == every["hidden_states"]
    for name in ("logits", "prompt_logits"):
        np.testing.assert_array_equal(as_array(final["meta_info"][name]), getattr(expected, name), strict=True)


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_choices_have_logits_and_hidden_states(served, oracle, path):
    _, client = served
    is_chat = "chat" in path
    messages = [{"role": "user", "content": "the"}]
    body = OURS | {"n": 2} | ({"messages": messages} if is_chat else {"prompt": [5, 6, 7]})
    params = OURS | ALL_ROWS | {"n": 2}
    (expected,) = oracle.chat(messages, params) if is_chat else oracle.generate([5, 6, 7], params)
    reply = client.post(path, json=body | ALL_ROWS).json()
    chunks = [event["choices"][0] for event in events_of(client, path, body | ALL_ROWS)]
    assert reply.get("prompt_logprobs") is None
    for choice, output in zip(reply["choices"], expected.outputs, strict=True):
        own = [chunk for chunk in chunks if chunk["index"] == output.index and "logits" in chunk]
        assert [row for chunk in own for row in chunk["hidden_states"]] == choice["hidden_states"]
        assert choice["hidden_states"] == output.hidden_states.tolist()
        np.testing.assert_array_equal(as_array(choice["logits"]), output.logits, strict=True)
        np.testing.assert_array_equal(np.concatenate([as_array(chunk["logits"]) for chunk in own]), output.logits)
        for part in (choice, own[0]):
            assert part["prompt_hidden_states"] == expected.prompt_hidden_states.tolist()
            np.testing.assert_array_equal(as_array(part["prompt_logits"]), expected.prompt_logits, strict=True)
    sglangs = body | {"n": 1, "return_hidden_states": True}
    last = expected.hidden_states[-1].tolist()
    assert client.post(path, json=sglangs).json()["choices"][0]["hidden_states"] == last
    final = events_of(client, path, sglangs)[-1]["choices"][0]
    assert (final["delta"] if is_chat else final)["hidden_states"] == last


def test_rows_count_against_the_limit_on_logprobs(served, monkeypatch):
    engine, client = served
    vocab_size = engine.client.model_config.vocab_size
    monkeypatch.setattr("continuo.entrypoints.protocols.reply.MAX_WHOLE_LOGPROBS", 6 * vocab_size)
    fits = OURS | {"prompt": [5, 6, 7], "return_logits": True}
    assert client.post("/v1/completions", json=fits).status_code == 200
    assert client.post("/v1/completions", json=fits | {"max_tokens": 50, "return_logits": "last"}).status_code == 200
    assert "logprobs; stream it" in client.post("/v1/completions", json=fits | {"logprobs": 1}).text
    assert len(events_of(client, "/v1/completions", fits | {"max_tokens": 7})) == 7
    session = client.post("/open_session", json={}).json()
    turn = {"input_ids": [5], "session_params": {"id": session}, "return_logits": True}
    for path, body, advice in [
        ("/v1/completions", fits | {"max_tokens": 7}, "lower max_tokens"),
        ("/v1/completions", fits | {"n": 2}, "lower max_tokens"),
        ("/v1/completions", fits | {"return_hidden_states": "last"}, "return_hidden_states and return_logits"),
        ("/v1/completions", fits | {"prompt": [5] * 8, "return_logits": "all", "stream": True}, "shorter prompts"),
        ("/generate", turn | {"stream": True}, "lower max_tokens"),
    ]:
        reply = client.post(path, json=body)
        assert reply.status_code == 400
        assert advice in reply.json()["error"]["message"]
    assert generate(client, **turn)["meta_info"]["prompt_tokens"] == 1  # the refused turn was never submitted


def test_a_stream_of_logits_runs_less_far_ahead_of_its_client(served, monkeypatch):
    engine, client = served
    bounds = []
    limit = 10 * engine.client.model_config.vocab_size
    monkeypatch.setattr("continuo.entrypoints.protocols.engine_backend.MAX_WHOLE_LOGPROBS", limit)
    monkeypatch.setattr(RequestHandle, "bound_unread", lambda _, most: bounds.append(most))
    for asks in (True, False):
        events_of(client, "/v1/completions", OURS | {"prompt": [5], "return_logits": asks})
    assert bounds[0] == 11
    assert bounds[1] > 2000


@pytest.mark.parametrize("name", ["return_logits", "return_hidden_states"])
@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses", {"input": "a"}), ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]})],
)
def test_a_reply_with_no_place_for_rows_refuses_them(served, path, body, name):
    reply = served[1].post(path, json=body | {"max_tokens": 1, name: True})
    assert reply.status_code == 400
    assert name in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "either text or input_ids"),
        ({"text": "a", "input_ids": [5]}, "either text or input_ids"),
        ({"input_ids": [5, 9999]}, "token ids from 0"),
        ({"text": ["a", "b"], "rid": ["one"]}, "rid has 1 entries"),
        ({"text": "a", "sampling_params": {"top_p": 7}}, "top_p"),
        ({"text": "a", "session_params": {"id": "s", "offset": 3}}, "session_params.offset is not supported"),
        ({"text": "a", "return_entropy": True}, "not supported"),
        ({"text": "a", "return_hidden_states": "first"}, '"output" or "last", not'),
        ({"text": ["a", "b"], "return_hidden_states": [True]}, "return_hidden_states has 1 entries"),
    ],
)
def test_a_bad_generate_is_explained(served, body, message):
    reply = served[1].post("/generate", json=body)
    assert reply.status_code == 400, reply.text
    assert message in reply.json()["error"]["message"]


def test_a_session_and_its_errors(served, oracle):
    engine, client = served
    session = client.post("/open_session", json={"capacity_of_str_len": 1000}).json()
    turn = {"session_params": {"id": session}}
    assert refusal(client.post("/open_session", json={"session_id": session})) == (409, "session_exists")
    with ThreadPoolExecutor() as pool:
        others = pool.submit(generate, client, **ENDLESS, rid="others")  # they keep the steps slow
        wait_until(lambda: stats(engine).running == 32)
        long = pool.submit(generate, client, input_ids=[5], sampling_params=SAMPLING | {"max_new_tokens": 900}, **turn)
        wait_until(lambda: stats(engine).running == 33)
        assert refusal(client.post("/generate", json={"text": "a", **turn})) == (409, "session_busy")
        assert client.post("/generate", json={"text": "a", "rid": "others"}).status_code == 400
        for body in ({"session_id": session}, {"rid": "others"}):
            assert client.post("/abort_request", json=body).json()["found"]
    for result in (long.result(), *others.result()):
        assert result["meta_info"]["finish_reason"]["type"] == "abort"
    made = long.result()["output_ids"] + generate(client, **turn)["output_ids"]
    assert made == oracle.generate([5], OURS | {"max_tokens": len(made)})[0].token_ids
    assert not client.post("/abort_request", json={"rid": "others"}).json()["found"]
    assert client.post("/close_session", json={"session_id": session}).is_success
    assert refusal(client.post("/generate", json={"text": "a", **turn})) == (410, "session_ended")
    assert refusal(client.post("/close_session", json={"session_id": "nobody"})) == (404, "session_not_found")


def test_a_trainers_round(served, model):
    engine, client = served
    before = generate(client, text="the")
    weights = load_file(model / "model.safetensors")
    buckets = [save({name: 1.5 * weights[name] for name in list(weights)[start::3]}) for start in range(3)]

    def send(bucket, update_id="round"):
        query = {"update_id": update_id, "bucket": bucket, "buckets": 3} | ({} if bucket else {"weight_version": "v1"})
        return client.post("/update_weights_from_tensor", content=buckets[bucket], params=query).status_code

    with ThreadPoolExecutor() as pool:
        running = pool.submit(generate, client, **ENDLESS)
        wait_until(lambda: stats(engine).running)
        assert client.post("/release_memory_occupation", json={"abort_all_requests": True}).is_success
    assert running.result()[-1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert client.post("/generate", json={"text": "a"}).status_code == 503
    assert client.get("/health").json()["status"] == "sleeping"
    assert client.post("/resume_memory_occupation", json={"tags": ["weights"]}).is_success
    assert [send(1, "abandoned"), send(2), send(0, "abandoned")] == [202, 202, 409]
    assert [send(2), send(0), send(1)] == [202, 202, 200]
    assert client.post("/resume_memory_occupation", json={"tags": ["kv_cache"]}).is_success
    assert client.get("/flush_cache").is_success
    after = generate(client, text="the")
    with inline(model) as fresh:
        fresh.update_weights({name: 1.5 * tensor for name, tensor in weights.items()})
        assert before["output_ids"] != after["output_ids"] == fresh.generate("the", OURS)[0].token_ids
    assert after["meta_info"]["weight_version"] == client.get("/server_info").json()["weight_version"] == "v1"
    bad = [
        client.post("/update_weights_from_tensor", json={"serialized_named_tensors": ["gASV"]}),
        client.post("/update_weights_from_tensor", content=buckets[0][:-1]),
        client.post("/update_weights_from_tensor", content=save({"nothing": torch.ones(1)})),
        client.post("/update_weights_from_tensor?bucket=x", content=buckets[0]),
        client.post("/update_weights_from_disk", json={"model_path": "/nowhere"}),
        client.post("/release_memory_occupation", json={"tags": ["all"]}),
    ]
    assert [reply.status_code for reply in bad] == [400] * len(bad)
    assert client.post("/flush_cache", headers={"Origin": "https://example.com"}).status_code == 403
    assert client.post("/update_weights_from_disk", json={"model_path": str(model)}).json()["weight_version"] == 2
    assert generate(client, text="the")["output_ids"] == before["output_ids"]


def test_without_the_flag_nothing_changes_the_engine(tiny):
    engine = AsyncEngine(tiny, orchestrator="inline")
    routes = ["update_weights_from_disk", "update_weights_from_tensor", "release_memory_occupation", "flush_cache"]
    with serving(engine) as url:
        assert {httpx.post(f"{url}/{route}").status_code for route in (*routes, "resume_memory_occupation")} == {404}
        assert httpx.post(f"{url}/abort_request", json={"abort_all": True}).status_code == 403
    engine.client.close()


@pytest.mark.slow
@on_separate_hosts
def test_ray_holds_routed_experts_for_a_while(model, oracle, request):
    import ray

    request.addfinalizer(RayNode(0, cpus=1).__exit__)
    request.addfinalizer(ray.shutdown)
    asks = OURS | {"return_routed_experts": "ray"}
    expected = oracle.generate([5, 6], asks | {"return_routed_experts": True})[0].routed_experts
    with inline(model, enable_return_routed_experts=True, ray_address=RAY_ADDRESS) as engine:
        reference = engine.generate([5, 6], asks)[0].routed_experts
    engine = AsyncEngine(model, orchestrator="inline", enable_return_routed_experts=True, ray_object_timeout=3)
    with serving(engine) as url:
        reply = httpx.post(f"{url}/v1/completions", json={"prompt": [5, 6], **asks}, timeout=60).json()
        handle = reply["choices"][0]["routed_experts"]
        keeper = ray.get_actor(handle["actor"], handle["namespace"])
        for object_ref in (reference, reference, keeper.get.remote(handle["key"]), keeper.get.remote(handle["key"])):
            np.testing.assert_array_equal(ray.get(object_ref), expected, strict=True)
        time.sleep(3.5)
        with pytest.raises(KeyError, match="older than 3 s"):
            ray.get(keeper.get.remote(handle["key"]))
    engine.client.close()
