"""Replicas behind one front, as real processes. `tests/cluster` simulates their failures."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from continuo import AsyncEngine
from support.engines import children, inline, is_gone, random_prompt, wait_until
from support.servers import serving
from support.topologies import PROMPTS, alone, assert_all_free, everything, from_example, workers

NORM = {"model.norm.weight": torch.linspace(0.5, 2, 72)}


@pytest.fixture(scope="module")
def replicas(tiny):
    with from_example("replicas", tiny) as engine:
        yield engine


def test_they_give_one_workers_answers_and_share_the_work(replicas, tiny):
    assert everything(replicas) == alone(tiny)
    wait_until(lambda: all(worker["compute_seconds_total"] for worker in workers(replicas).values()))
    assert_all_free(replicas)


def test_a_prompt_finds_its_prefix_and_a_session_stays_put(replicas):
    prefixes = [random_prompt(64, seed) for seed in range(500, 505)]
    for last_token, num_cached_tokens in ((5, 0), (6, 64)):
        for prefix in prefixes:
            (result,) = replicas.generate([*prefix, last_token], {"max_tokens": 1})
            assert result.num_cached_tokens == num_cached_tokens
    with replicas.session() as session:
        session.generate([9], {"max_tokens": 50, "ignore_eos": True})  # the front has seen none of its blocks
        assert [session.generate([9], {"max_tokens": 1}).num_cached_tokens for _ in range(3)] == [48] * 3


def test_updates_and_sleep_reach_every_replica(replicas, tiny):
    with inline(tiny) as single:
        single.update_weights(NORM)
        replicas.update_weights(NORM)
        assert everything(replicas) == everything(single)
    resident = {name: children(replicas)[name].memory_info().rss for name in workers(replicas)}
    replicas.sleep()
    for name, size in resident.items():
        assert children(replicas)[name].memory_info().rss < size
    replicas.update_weights_from_disk(tiny)
    replicas.wake()
    assert everything(replicas) == alone(tiny)
    assert_all_free(replicas)


def test_workers_are_added_and_drained_while_serving(tiny):
    def keep_asking():
        while not done.is_set():
            reply = client.post("/v1/completions", json={"prompt": PROMPTS[6], "max_tokens": 200, "seed": 1})
            texts.append(reply.json()["choices"][0]["text"])

    engine = AsyncEngine(tiny, enable_admin=True)
    done = threading.Event()
    texts = []
    with serving(engine) as url, httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor() as pool:
        asking = [pool.submit(keep_asking) for _ in range(2)]
        first = children(engine)
        try:
            refused = [("drain", {"name": "worker"}), ("drain", {"name": "x"}), ("add", {"stage": "encode"})]
            refused.append(("add", {"stge": "decode"}))
            assert {client.post(f"/{verb}_worker", json=body).status_code for verb, body in refused} == {400}
            assert client.post("/add_worker").json()["name"] == "worker-1"
            assert engine.client.sequence_capacity == 512
            assert client.post("/drain_worker", json={"name": "worker"}).is_success
            assert engine.client.sequence_capacity == 256
            wait_until(lambda: is_gone(first["worker"]) and is_gone(first["detokenizer"]))
            time.sleep(0.3)
        finally:
            done.set()
        for call in asking:
            call.result()
        assert len(set(texts)) == 1
        info = client.get("/server_info").json()
        assert [worker["name"] for worker in info["workers"]] == ["worker-1"]
        assert info["restarts"] == 0
        labels = f'model_name="{tiny}",stage="worker",worker="worker-1"'
        assert f"continuo:stage_compute_seconds_total{{{labels}}}" in client.get("/metrics").text
    engine.client.close()
