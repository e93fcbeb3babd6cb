"""Several ranks give one rank's bits: spawned, in lockstep, and under torchrun."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import httpx
import psutil
import pytest
import torch
from transformers import AutoModel

from continuo import Engine, EngineError
from continuo.engine.worker.runner.runner import ModelRunner
from continuo.kernels.cpu.ops import CpuOps
from support.checkpoints import make_adapter, make_checkpoint
from support.engines import answers, assert_drained, children, inline, is_gone, load_oracle, random_prompt, wait_until
from support.families import CONFIGS
from support.servers import ServerProcess, torchrun
from support.threaded_ranks import on_ranks

PROMPTS = [random_prompt(length, length) for length in (1, 20, 90)]
PARAMS = [
    {"max_tokens": 6, "ignore_eos": True, "logprobs": 1, **options}
    for options in ({"temperature": 0}, {"seed": 1, "n": 2, "prompt_logprobs": 0}, {"seed": 2, "top_p": 0.9})
]
NORM = {"model.norm.weight": torch.linspace(0.5, 2, 72)}


def everything(engine, rank=0):
    return [(result.outputs, result.prompt_logprobs) for result in engine.generate(PROMPTS, PARAMS)]


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        *((family, 2, {}) for family in ("qwen2", "gemma3_text", "phi3", "gpt2", "granitemoe", "qwen3_moe")),
        *((family, 2, {}) for family in ("qwen3_next", "qwen3_5_text", "nemotron_h", "granitemoehybrid", "lfm2_moe")),
        *((family, 2, {}) for family in ("gemma4_text", "gpt_oss", "deepseek_v3", "muse_glimmer_text")),
        ("minimax_m2", 6, {}),
        ("llama", 6, {"max_num_batched_tokens": 32}),  # more ranks than KV heads, and an MLP that 6 does not divide
        ("mixtral", 2, {"quantization": "int4", "speculative_config": {"method": "ngram"}, "async_scheduling": True}),
        ("mistral", 4, {"tensor_parallel_size": 2, "quantization": "int8"}),
    ],
    ids=str,
)
def test_every_rank_has_one_ranks_bits(tmp_path, monkeypatch, family, size, settings):
    model = make_checkpoint(tmp_path, family, torch.bfloat16, **CONFIGS[family])
    with inline(model, **settings | {"tensor_parallel_size": 1}) as alone:
        expected = everything(alone)
    assert on_ranks(monkeypatch, size, everything, model, **settings) == [expected] * size


def test_adapters_embedders_and_the_other_back_ends_split_too(tiny, tmp_path, monkeypatch):
    def with_adapter(engine, rank=0):
        return answers(engine.generate(PROMPTS, PARAMS[0] | {"lora": "a"}))

    def embedded(engine, rank=0):
        return engine.embed(PROMPTS)

    def tokens(engine, rank=0):
        return engine.generate(PROMPTS[1], {"max_tokens": 3, "temperature": 0})[0].token_ids

    adapter = make_adapter(tmp_path / "adapter", load_oracle(tiny), target_modules="all-linear")
    bert = make_checkpoint(tmp_path / "bert", "bert", auto_class=AutoModel, num_key_value_heads=None)
    mixtral = make_checkpoint(tmp_path / "mixtral", "mixtral", **CONFIGS["mixtral"])
    cases = [(with_adapter, tiny, {"lora_modules": {"a": adapter}}), (embedded, bert, {})]
    for work, model, settings in [*cases, (tokens, mixtral, {"kernels": "reference"})]:
        with inline(model, **settings) as alone:
            assert on_ranks(monkeypatch, 2, work, model, **settings) == [work(alone)] * 2


def test_a_rank_packs_only_its_share(tiny, monkeypatch):
    def pack(ops, parts, *others, **options):
        packed.append(sum(part.numel() for part in parts))
        return usual(ops, parts, *others, **options)

    packed = []
    usual = CpuOps.pack_matrix
    monkeypatch.setattr(CpuOps, "pack_matrix", pack)
    inline(tiny).close()
    whole = sum(packed)
    packed.clear()
    on_ranks(monkeypatch, 2, lambda engine, rank: None, tiny)
    assert whole <= sum(packed) < 1.01 * whole


def test_heads_that_cannot_be_split_are_explained(tiny):
    with pytest.raises(ValueError, match=r"6 attention heads and 2 KV heads cannot be split.* fit: 1, 2, 6"):
        Engine(tiny, tp=3)
    with pytest.raises(ValueError, match="under torchrun, use spmd"):
        inline(tiny, tp=2)
    with pytest.raises(ValueError, match="start the program with torchrun"):
        Engine(tiny, orchestrator="spmd")


def test_spawned_ranks_update_together_and_outlive_the_loss_of_one(tiny):
    long = {"max_tokens": 60, "seed": 1, "n": 4, "ignore_eos": True}
    with inline(tiny) as alone, Engine(tiny, tensor_parallel_size=2) as engine:
        assert everything(engine) == everything(alone)
        for updated in (alone, engine):
            updated.sleep()
            updated.update_weights(NORM)
            updated.wake()
        grammar = {"regex": "[a-z]{9}", "seed": 1}
        assert answers(engine.generate([5], grammar)) == answers(alone.generate([5], grammar))
        stream = engine.stream([5], long)
        processes = children(engine)
        checker = processes.pop("grammar checker")
        deltas = [next(stream)]
        processes["worker rank 1"].kill()
        deltas += stream
        for output in alone.generate([5], long)[0].outputs:
            assert [delta.token_ids[0] for delta in deltas if delta.index == output.index] == output.token_ids
        assert engine.client.restarts == 1
        assert all(map(is_gone, processes.values()))
        assert not is_gone(checker)
        assert_drained(engine)


def test_ranks_at_different_speeds_get_the_same_results(tiny, monkeypatch):
    def work(engine, rank):
        time.sleep(0.3 * rank)
        results = engine.generate(PROMPTS, {"max_tokens": 5})  # with no seed
        with pytest.raises(ValueError, match="top_p"):
            engine.generate([5], {"top_p": 7})
        session = engine.session()
        stream = session.stream([5], {"ignore_eos": True})
        next(stream)
        time.sleep(0.1 * (1 - rank))
        cancelled = session.cancel()
        with pytest.raises(ValueError, match="different weights"):
            engine.update_weights({name: tensor * rank for name, tensor in NORM.items()})
        engine.update_weights(NORM)
        return results, cancelled, session.generate(None, {"max_tokens": 3})

    first, second = on_ranks(monkeypatch, 2, work, tiny)
    assert first == second
    assert first[1].finish_reason == "abort"
    assert first[2].weight_version == 1


def test_an_error_on_one_rank_ends_them_all(tiny, monkeypatch):
    def messages(work, **settings):
        errors = on_ranks(monkeypatch, 2, work, tiny, watchdog_timeout=0.5, **settings)
        assert all(isinstance(error, EngineError | ValueError | ZeroDivisionError) for error in errors), errors
        return list(map(str, errors))

    def breaks(engine, rank):
        broken.append(engine.client.orchestrator._thread if rank else None)
        engine.generate([5])

    def forward(runner, step):
        if threading.current_thread() in broken:
            raise KeyError("a kernel")
        return usual(runner, step)

    assert "different calls" in messages(lambda engine, rank: engine.generate([5 + rank]))[0]
    assert "rank 1 has closed" in messages(lambda engine, rank: engine.generate([5 // (1 - rank)]))[0]
    assert "different values of max_num_seqs" in messages(everything, max_num_seqs=lambda rank: 1 + rank)[0]
    assert "rank 1: " in messages(everything, lora_modules=lambda rank: "a=/nowhere" if rank else None)[0]
    broken = []
    usual = ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", forward)
    assert "rank 1: KeyError('a kernel')" in messages(breaks)[0]


def run_trainer(model, folder, jobs):
    command = [*torchrun(2), "-m", "support.trainer", model, folder, json.dumps(jobs)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["ranks"] == 2
    assert first["children"] == 0
    assert first["choice"] in ("fox", "dog")
    return first["tokens"]


@pytest.mark.slow
def test_a_trainer_under_torchrun(tiny, tmp_path):
    with inline(tiny, dtype="float32") as alone:
        expected = [result.token_ids for result in alone.generate(PROMPTS, PARAMS)]
    assert run_trainer(tiny, tmp_path, [PROMPTS, PARAMS]) == expected


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_granite_on_two_ranks(tmp_path):
    granite = "ibm-granite/granite-3.1-1b-a400m-instruct"
    jobs = [["The capital of France", "def fib(n):"], PARAMS[0] | {"max_tokens": 32}]
    with inline(granite, dtype="float32") as alone:
        expected = alone.generate(*jobs)
    with Engine(granite, dtype="float32", tensor_parallel_size=2) as engine:
        assert answers(engine.generate(*jobs)) == answers(expected)
    assert run_trainer(granite, tmp_path, jobs) == [result.token_ids for result in expected]


@pytest.mark.parametrize("ending", ["signal", pytest.param("lost rank", marks=pytest.mark.slow)])
def test_a_server_under_torchrun_listens_on_rank_0(tiny, engine, ending):
    with ServerProcess(tiny, "--port", 0, launcher=[*torchrun(2), "-m", "continuo"]) as server:
        url = server.wait_for_url()
        ranks = psutil.Process(server.process.pid).children()
        try:
            reply = httpx.post(f"{url}/v1/completions", json={"prompt": PROMPTS[1], "seed": 1}, timeout=60).json()
            assert reply["choices"][0]["text"] == engine.generate(PROMPTS[1], {"seed": 1, "max_tokens": 16})[0].text
            assert server.log.count("serving on") == 1
            if ending == "signal":
                server.process.send_signal(signal.SIGTERM)
            else:
                next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
            wait_until(lambda: all(map(is_gone, ranks)), 20)
            assert ending != "signal" or "the engine failed" not in server.log
        finally:
            for rank in ranks:
                if not is_gone(rank):
                    rank.kill()
