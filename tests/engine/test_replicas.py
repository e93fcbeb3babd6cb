"""Replicas behind one front, as real processes."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch

from continuo import AsyncEngine, EngineError
from continuo.engine.orchestrator import launching
from support import faulty_child as faults
from support.engines import answers, children, inline, is_gone, random_prompt, wait_until
from support.pinning import count_weights_as_large, write_into
from support.servers import serving
from support.topologies import PROMPTS, alone, assert_all_free, everything, from_example, workers

LONG = {"max_tokens": 900, "seed": 1, "ignore_eos": True, "n": 4}
NORM = {"model.norm.weight": torch.linspace(0.5, 2, 72)}


@pytest.fixture(scope="module")
def replicas(tiny):
    with from_example("replicas", tiny) as engine:
        yield engine


def test_they_give_one_workers_answers_and_share_the_work(replicas, tiny):
    assert everything(replicas) == alone(tiny)
    wait_until(lambda: all(own["compute_seconds_total"] for own in workers(replicas).values()))
    assert_all_free(replicas)


def test_a_prompt_finds_its_prefix_and_a_session_stays_put(replicas):
    prefixes = [random_prompt(64, seed) for seed in range(500, 505)]
    hits = [
        replicas.generate([*own, last], {"max_tokens": 1})[0].num_cached_tokens for last in (5, 6) for own in prefixes
    ]
    assert hits == [0] * 5 + [64] * 5
    with replicas.session() as session:
        session.generate([9], {"max_tokens": 50, "ignore_eos": True})  # the front has seen none of its blocks
        assert [session.generate([9], {"max_tokens": 1}).num_cached_tokens for _ in range(3)] == [48] * 3


def test_a_dead_replicas_requests_move_at_once_and_changes_reach_all(replicas, tiny):
    with inline(tiny) as single, ThreadPoolExecutor() as pool:
        for engine in (replicas, single):  # its file must outlast the next update, for the one that is loading it
            engine.update_weights({name: own.flip(0) for name, own in NORM.items()})
        call = pool.submit(replicas.generate, PROMPTS[:4], LONG)
        wait_until(lambda: all(own["running"] for own in workers(replicas).values()))
        children(replicas)["worker-1"].kill()
        wait_until(lambda: replicas.client.restarts)
        (loading := children(replicas)["worker-1"]).suspend()  # so only the other can have finished them
        assert (answers(call.result()), replicas.client.status) == (answers(single.generate(PROMPTS[:4], LONG)), "ok")
        with pytest.raises(ValueError, match="worker-0 is the last that can generate"):
            replicas.client.admin.drain_worker("worker-0")
        single.update_weights(NORM), replicas.update_weights(NORM)
        loading.resume()  # it was told to load the old weights
        wait_until(lambda: workers(replicas)["worker-1"]["status"] == "ok")
        assert replicas.client.restarts == 1
        wait_until(lambda: len(list(replicas.client.admin._store.folder.iterdir())) == 1)
        before = workers(replicas)["worker-1"]["compute_seconds_total"]
        assert everything(replicas) == everything(single)
        wait_until(lambda: workers(replicas)["worker-1"]["compute_seconds_total"] > before)
        resident = {name: children(replicas)[name].memory_info().rss for name in workers(replicas)}
        replicas.sleep()
        assert all(children(replicas)[name].memory_info().rss < size for name, size in resident.items())
        replicas.update_weights_from_disk(tiny), replicas.wake()
    assert everything(replicas) == alone(tiny)
    assert_all_free(replicas)


def test_workers_are_added_and_drained_while_serving(tiny):
    def keep_asking():
        while not done.is_set():
            reply = client.post("/v1/completions", json={"prompt": PROMPTS[6], "max_tokens": 200, "seed": 1})
            texts.append(reply.json()["choices"][0]["text"])

    engine, done, texts = AsyncEngine(tiny, enable_admin=True), threading.Event(), []
    with serving(engine) as url, httpx.Client(base_url=url, timeout=60) as client, ThreadPoolExecutor() as pool:
        asking, first = [pool.submit(keep_asking) for _ in range(2)], children(engine)
        try:
            refused = [("drain", {"name": "worker"}), ("drain", {"name": "x"}), ("add", {"stage": "encode"})]
            refused.append(("add", {"stge": "decode"}))
            assert {client.post(f"/{verb}_worker", json=body).status_code for verb, body in refused} == {400}
            assert client.post("/add_worker").json()["name"] == "worker-1"
            assert client.post("/drain_worker", json={"name": "worker"}).is_success
            assert all(map(is_gone, first.values()))
            time.sleep(0.3)
        finally:
            done.set()
        assert ([call.result() for call in asking], len(set(texts))) == ([None] * 2, 1)
        info = client.get("/server_info").json()
        assert ([own["name"] for own in info["workers"]], info["restarts"]) == (["worker-1"], 0)
        labels = f'model_name="{tiny}",stage="worker",worker="worker-1"'
        assert f"continuo:stage_compute_seconds_total{{{labels}}}" in client.get("/metrics").text
    engine.client.close()


@pytest.mark.slow
def test_a_request_that_kills_every_replica_is_dropped_alone(tiny, monkeypatch):
    monkeypatch.setattr(launching, "ENTRY_MODULE", faults.__name__)
    params = {"max_tokens": 200, "seed": 1, "ignore_eos": True, "logit_bias": {faults.BREAKS_TEXT: -100}}
    with from_example("replicas", tiny) as engine:
        with pytest.raises(EngineError, match="prompt 0: this request was dropped") as failure:
            engine.generate([[faults.KILLS], *PROMPTS], params)
        assert answers(failure.value.results[1:]) == alone(tiny, lambda own: answers(own.generate(PROMPTS, params)))
        assert_all_free(engine)


@pytest.mark.slow
def test_a_request_survives_three_replicas_that_fall_silent(tiny):
    with from_example("replicas", tiny, data_parallel_size=4, watchdog_timeout=4) as engine:
        for number in range(3):
            children(engine)[f"worker-{number}"].suspend()
            time.sleep(0.3)
        assert engine.generate(PROMPTS[6], {"max_tokens": 5, "ignore_eos": True})[0].finish_reason == "length"


@pytest.mark.slow
def test_a_replica_that_cannot_load_again_is_left_behind(tiny_copy, monkeypatch):
    count_weights_as_large(monkeypatch)
    with from_example("replicas", tiny_copy, max_restarts=2) as engine:
        expected = everything(engine)
        write_into(tiny_copy / "model.safetensors")
        children(engine)["worker-0"].kill()
        wait_until(lambda: list(workers(engine)) == ["worker-1"])
        with pytest.raises(ValueError, match="have changed since they were loaded"):
            engine.client.admin.add_worker("worker")
        assert everything(engine) == expected
