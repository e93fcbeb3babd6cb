"""Real child processes die, freeze and misbehave, and callers see only a pause."""

import logging
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from continuo import Engine, EngineError
from continuo.engine.orchestrator import launching
from support import faulty_child as faults
from support.engines import answers, assert_drained, children, inline, is_gone, random_prompt, stats, wait_until
from support.pinning import count_weights_as_large, write_into

PROMPTS = [random_prompt(length, length) for length in (1, 20, 300, 45)]
PARAMS = [
    {"max_tokens": 700, "ignore_eos": True, "seed": seed, "n": 8, **own}
    for seed, own in enumerate(
        [
            {"logprobs": 2, "temperature": 3},
            {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.1},
            {"stop": ["e t", " s!"], "min_tokens": 300, "temperature": 2},
            {"top_k": 5, "logit_bias": {7: 3}},
        ]
    )
]


@pytest.fixture
def faulty(monkeypatch):
    monkeypatch.setattr(launching, "ENTRY_MODULE", faults.__name__)


def restarts(engine):
    return engine.client.restarts


def delivered(engine):
    return sum(len(entry.token_ids) for entry in list(engine.client.orchestrator.steward.ledger.entries.values()))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, marks=pytest.mark.slow),
        {"async_scheduling": True, "quantization": "int8", "speculative_config": {"method": "ngram"}},
    ],
    ids=str,
)
def test_answers_survive_each_child_dying_and_freezing(tiny, settings):
    settings = settings | {"max_num_seqs": 8}
    with inline(tiny, **settings) as undisturbed:
        expected = undisturbed.generate(PROMPTS, PARAMS)
    with Engine(tiny, watchdog_timeout=1.5, **settings) as engine, ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, PROMPTS, PARAMS)
        blows = [("worker", "kill"), ("detokenizer", "kill"), ("worker", "suspend"), ("detokenizer", "suspend")]
        for count, (role, blow) in enumerate(blows, start=1):
            before, processes = delivered(engine), children(engine)
            wait_until(lambda before=before: abs(delivered(engine) - before) > 200)
            getattr(processes[role], blow)()
            wait_until(lambda count=count: restarts(engine) == count)
            assert is_gone(processes[role])
            assert is_gone(processes["worker"]) == (role == "worker")
            wait_until(lambda: engine.client.status == "ok")
        assert answers(call.result()) == answers(expected)
        assert [result.num_cached_tokens for result in call.result()] == [r.num_cached_tokens for r in expected]
        assert_drained(engine)


def test_calls_and_aborts_during_a_recovery(tiny, engine):
    (expected,) = engine.generate("the", {"max_tokens": 5, "seed": 1})
    stream = engine.stream("the", {"ignore_eos": True, "n": 64})
    next(stream)
    children(engine)["worker"].kill()
    wait_until(lambda: engine.client.status == "recovering")
    late = engine.stream("the", {"max_tokens": 5, "seed": 1})
    stream.abort()
    assert [delta.finish_reason for delta in stream if delta.finish_reason] == ["abort"] * 64
    assert engine.client.status == "recovering"  # the abort did not wait for a worker
    assert "".join(delta.text for delta in late) == expected.text


@pytest.mark.usefixtures("faulty")
@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ([faults.KILLS], {"n": 2}, "worker process was killed"),
        pytest.param([faults.KILLS_LATER], {}, "worker process was killed", marks=pytest.mark.slow),
        ([5], {"logit_bias": {faults.BREAKS_TEXT: 100}}, "detokenizer process failed: ZeroDivisionError"),
    ],
)
def test_a_request_that_keeps_killing_a_child_fails_alone(tiny, prompt, params, cause):
    prompts = [*PROMPTS[:2], prompt, *PROMPTS[2:]]
    own = {"max_tokens": 60, "seed": 1, "ignore_eos": True, "logit_bias": {faults.BREAKS_TEXT: -100}}
    with inline(tiny) as undisturbed:
        expected = answers(undisturbed.generate(PROMPTS, own))
    with Engine(tiny) as engine:
        with pytest.raises(EngineError, match=f"prompt 2: this request was dropped.* {cause}") as failure:
            engine.generate(prompts, [own, own, own | params, own, own])
        results = failure.value.results
        assert results.pop(2).finish_reason == "abort"
        assert answers(results) == expected
        assert restarts(engine) <= 5
        assert_drained(engine)


@pytest.mark.usefixtures("faulty")
@pytest.mark.slow
def test_culprits_in_a_row_do_not_use_up_the_restarts_and_a_long_step_is_no_hang(tiny, caplog):
    with Engine(tiny, max_restarts=3, watchdog_timeout=1) as engine:
        for mark, cause in ((faults.RAISES, "a kernel fell over"), (faults.STICKS, "no progress for 1 s")):
            with pytest.raises(EngineError, match=f"dropped.*{cause}"):
                engine.generate([mark])
        assert engine.generate([faults.DAWDLES], {"max_tokens": 1})[0].token_ids
        assert restarts(engine) == 6
    assert "Traceback" in caplog.text


@pytest.mark.usefixtures("faulty")
def test_restarts_are_bounded_when_every_request_kills(tiny, monkeypatch):
    monkeypatch.setenv("EVERY_STEP_KILLS", "1")
    with Engine(tiny, max_restarts=4) as engine:
        with pytest.raises(EngineError, match=r"was killed.*--max-restarts"):
            engine.generate(PROMPTS)
        assert (restarts(engine), engine.client.status) == (4, "failed")


def test_a_worker_that_cannot_load_again_gives_its_own_error(tiny_copy, caplog, monkeypatch):
    count_weights_as_large(monkeypatch)
    with Engine(tiny_copy, max_restarts=4) as engine, caplog.at_level(logging.WARNING):
        stream = engine.stream("the", {"ignore_eos": True, "n": 64})
        write_into(tiny_copy / "model.safetensors")
        children(engine)["worker"].kill()
        with pytest.raises(EngineError, match="have changed since they were loaded"):
            list(stream)
        wait_until(lambda: not children(engine))


def test_a_child_that_freezes_while_it_loads_again_is_replaced(tiny):
    with Engine(tiny, watchdog_timeout=1) as engine:
        children(engine)["worker"].kill()
        wait_until(lambda: restarts(engine) == 1 and len(children(engine)) == 2)
        children(engine)["worker"].suspend()
        assert engine.generate("the", {"max_tokens": 1})[0].token_ids
        assert (restarts(engine), stats(engine).running) == (2, 0)


def test_a_lost_folder_and_a_failed_fork_are_got_over(engine, monkeypatch):
    popen, errors = subprocess.Popen, [OSError("no memory")]

    def flaky(*arguments, **options):
        if errors:
            raise errors.pop()
        return popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", flaky)
    shutil.rmtree(engine.client.orchestrator.folder)
    children(engine)["detokenizer"].kill()
    assert engine.generate("the", {"max_tokens": 1})[0].token_ids
    assert not errors


def test_the_worker_waits_for_a_detokenizer_that_lags(engine):
    processes = children(engine)
    processes["detokenizer"].suspend()
    before, stream = stats(engine).generated_tokens, engine.stream("the", {"ignore_eos": True, "n": 1000})
    wait_until(lambda: processes["worker"].cpu_percent(0.3) < 20, 15)
    stream.abort()
    time.sleep(0.5)  # so that the worker takes the abort while it has no room to report it
    processes["detokenizer"].resume()
    assert [delta.finish_reason for delta in stream if delta.finish_reason] == ["abort"] * 1000
    assert stats(engine).generated_tokens - before < 200_000


def test_logits_that_are_not_numbers_fail_only_their_request(tiny_copy):
    weights = load_file(tiny_copy / "model.safetensors")
    weights["model.embed_tokens.weight"][410] = float("nan")
    save_file(weights, tiny_copy / "poisoned")
    (tiny_copy / "poisoned").replace(tiny_copy / "model.safetensors")
    params = {"max_tokens": 9, "seed": 0, "logit_bias": {410: -100}}
    with inline(tiny_copy) as engine:
        with pytest.raises(EngineError, match=r"prompt 0: .*not finite") as failure:
            engine.generate([[410] * 20, [5, 6]], params)
        assert answers(failure.value.results[1:]) == answers(engine.generate([5, 6], params))
        assert_drained(engine)
