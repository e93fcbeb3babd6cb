"""Each token's experts, against transformers, through everything that could lose or shift a row."""

import numpy as np
import pytest

from continuo import Engine
from support.checkpoints import make_checkpoint
from support.engines import children, inline, load_oracle, random_prompt, stats, wait_until
from support.families import CONFIGS
from support.routes import assert_routes_match, chosen_experts

ASKS = {"return_routed_experts": True, "max_tokens": 30, "seed": 1, "ignore_eos": True}
ON = {"enable_return_routed_experts": True, "dtype": "float32"}
PROMPTS = [random_prompt(length, length) for length in (1, 17, 70)]


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("mixtral"), "mixtral", **CONFIGS["mixtral"])


@pytest.fixture(scope="module")
def expected(mixtral):
    with inline(mixtral, **ON) as engine:
        return engine.generate(PROMPTS, ASKS)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.token_ids == wanted.token_ids
        np.testing.assert_array_equal(result.routed_experts, wanted.routed_experts)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_moe", "mixtral"])
def test_they_are_those_of_transformers_and_change_no_answer(tmp_path, family):
    model = make_checkpoint(tmp_path, family, **CONFIGS[family])
    with inline(model, **ON) as engine, inline(model, dtype="float32") as plain:
        results = engine.generate(PROMPTS, ASKS | {"logprobs": 1})
        others = plain.generate(PROMPTS, ASKS | {"logprobs": 1, "return_routed_experts": False})
    for result, other in zip(results, others, strict=True):
        assert_routes_match(load_oracle(model), result)
        assert result.logprobs == other.logprobs
        assert other.routed_experts is None


@pytest.mark.parametrize(
    "family",
    ["qwen3_next", "gemma4_text", "gpt_oss", "deepseek_v3", "minimax_m2", "nemotron_h", "granitemoehybrid", "lfm2_moe"],
)
def test_every_kind_of_router_reports_its_choices_also_from_the_cache(tmp_path, family):
    model = make_checkpoint(tmp_path, family, **CONFIGS[family])
    with inline(model, **ON) as engine:
        cold, warm = (engine.generate(PROMPTS[2], ASKS)[0] for _ in range(2))
    assert warm.num_cached_tokens
    assert_same([warm], [cold])
    np.testing.assert_array_equal(np.sort(cold.routed_experts), np.sort(chosen_experts(load_oracle(model), cold)))


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 128, "max_num_batched_tokens": 9, "async_scheduling": True},
        {"speculative_config": {"method": "draft_model", "model": "itself"}},
    ],
    ids=["preemption", "speculation"],
)
def test_they_are_the_same_whatever_the_scheduler_does(mixtral, expected, settings):
    drafts = "speculative_config" in settings
    if drafts:
        settings = {"speculative_config": settings["speculative_config"] | {"model": mixtral, "quantization": "int4"}}
    with inline(mixtral, **ON, **settings) as engine:
        engine.generate(PROMPTS[2], {"max_tokens": 1})  # it does not ask, and its blocks are hit below
        results = engine.generate(PROMPTS[::-1], ASKS)[::-1]
        assert_same(results, expected)
        assert results[2].num_cached_tokens == 64
        assert stats(engine).accepted_drafts if drafts else stats(engine).preemptions


def test_their_rows_follow_the_output_to_its_end(mixtral, expected):
    whole = expected[2]
    with inline(mixtral, **ON) as engine:
        texts = (engine.detokenize([token_id]) for token_id in whole.token_ids[5:])
        stop = next(text for text in texts if text and text.isascii())
        cases = [{"stop": stop}, {"stop_token_ids": whole.token_ids[3:4]}, {"max_tokens": 1}, {"max_tokens": 0, "n": 2}]
        for case in cases:
            for output in engine.generate(PROMPTS[2], ASKS | case)[0].outputs:
                assert len(output.token_ids) < 30
                np.testing.assert_array_equal(output.routed_experts, whole.routed_experts[: 69 + len(output.token_ids)])
        assert engine.generate([5], ASKS | {"max_tokens": 0})[0].routed_experts.shape == (0, 2, 2)
        with engine.session() as session:
            stream = session.stream(PROMPTS[2], ASKS | {"max_tokens": 900})
            next(stream)
            cancelled = session.cancel()
            assert cancelled.finish_reason == "abort"
            assert len(cancelled.routed_experts) == 69 + len(cancelled.token_ids)
            np.testing.assert_array_equal(list(stream)[-1].routed_experts, cancelled.routed_experts)
            assert_routes_match(load_oracle(mixtral), session.generate([7, 8], ASKS))


@pytest.mark.slow
def test_they_survive_a_restart(mixtral):
    params = ASKS | {"max_tokens": 900, "n": 16}
    with Engine(mixtral, **ON) as engine:
        (undisturbed,) = engine.generate(PROMPTS[2], params)
        stream = engine.stream(PROMPTS[2], params)
        next(stream)
        children(engine)["worker"].kill()
        last = {delta.index: delta for delta in stream}
        wait_until(lambda: engine.client.restarts == 1)
    for output in undisturbed.outputs:
        np.testing.assert_array_equal(last[output.index].routed_experts, output.routed_experts)


@pytest.mark.slow
def test_the_triton_kernels_leave_the_same(mixtral, expected):
    pytest.importorskip("triton")
    with inline(mixtral, kernels="triton", max_num_seqs=2, async_scheduling=True, **ON) as engine:
        (result,) = engine.generate(PROMPTS[1], ASKS | {"max_tokens": 3})
    np.testing.assert_array_equal(result.routed_experts, expected[1].routed_experts[:19])


def test_asking_in_vain_is_explained(tiny, mixtral, engine, monkeypatch):
    with pytest.raises(ValueError, match="--enable-return-routed-experts"):
        engine.generate([5], ASKS)
    with pytest.raises(ValueError, match="needs a generating mixture of experts"):
        inline(tiny, **ON)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with inline(mixtral, **ON) as recording:
        with pytest.raises(ValueError, match='true, false or "ray"'):
            recording.generate([5], {"return_routed_experts": "yes"})
        with pytest.raises(ValueError, match=r"no Ray cluster.*--ray-address"):
            recording.generate([5], {"return_routed_experts": "ray"})
