"""Speculation changes no token, and stops where it does not pay."""

import functools

import pytest

from continuo import Engine
from continuo.engine.worker.platforms.cpu import CpuPlatform
from continuo.engine.worker.runner.draft_model import DraftModel
from support.checkpoints import EOS, make_checkpoint
from support.engines import answers, assert_drained, inline, random_prompt, stats

FEW = dict.fromkeys(range(10, 13), 7.0)  # so few likely tokens that lookups are often right, and often wrong
PROMPTS = [random_prompt(1), random_prompt(40, 1) * 2, random_prompt(31, 2), random_prompt(150, 3)]
PARAMS = [
    {"max_tokens": 60, "ignore_eos": True, "logprobs": 2, "seed": seed, "logit_bias": FEW, **options}
    for seed, options in enumerate(
        [
            {"temperature": 0},
            {"n": 2, "top_k": 30, "top_p": 0.9, "temperature": 0.5},
            {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.05},
            {"stop_token_ids": [11], "min_tokens": 33, "stop": ["(("]},
        ]
    )
]


@pytest.fixture(scope="module")
def unrelated(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("unrelated"), "qwen3", num_hidden_layers=1, head_dim=16)


@pytest.fixture(params=["ngram", "a near copy", "an unrelated model"])
def config(request, tiny, unrelated):
    configs = {"a near copy": {"model": tiny, "quantization": "int4"}, "an unrelated model": {"model": unrelated}}
    return configs.get(request.param, {"method": "ngram", "prompt_lookup_min": 1})


@pytest.fixture(scope="module")
def plain_answers(tiny):
    @functools.cache
    def answers_with(quantization):
        with inline(tiny, quantization=quantization) as engine:
            return answers(engine.generate(PROMPTS, PARAMS))

    return answers_with


@pytest.fixture
def free_drafts(monkeypatch):
    monkeypatch.setattr("continuo.managers.speculation.speculator._ALLOWANCE_PER_STEP", 100)
    monkeypatch.setattr(CpuPlatform, "speculative_step_tokens", 64)


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_seqs": 1},
        {"async_scheduling": True, "max_num_batched_tokens": 9},
        {"kv_cache_tokens": 240},
        {"quantization": "int8", "enable_prefix_caching": False},
    ],
    ids=str,
)
def test_tokens_and_logprobs_are_the_same_bits(tiny, plain_answers, config, settings):
    expected = plain_answers(settings.get("quantization"))
    with inline(tiny, speculative_config=config, **settings) as engine:
        for _ in ("cold", "warm"):
            assert answers(engine.generate(PROMPTS, PARAMS)) == expected
        assert_drained(engine)
        assert 0 < stats(engine).accepted_drafts < stats(engine).drafted_tokens


@pytest.mark.usefixtures("free_drafts")
@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 240}, {"max_num_batched_tokens": 9}], ids=str)
def test_a_model_that_drafts_for_itself_is_never_wrong(tiny, settings):
    """So the draft model's cache, its sampling parameters and its noise all keep up with the request."""
    with inline(tiny, speculative_config={"model": tiny}, **settings) as engine:
        for _ in ("cold", "warm"):
            engine.generate(PROMPTS[:3] * 2, PARAMS[:3] * 2)
        assert stats(engine).accepted_drafts == stats(engine).drafted_tokens > 100


def test_refused_drafts_become_rare(tiny, unrelated):
    with inline(tiny, speculative_config={"model": unrelated}) as engine:
        engine.generate("the", {"max_tokens": 1000, "ignore_eos": True, "temperature": 0})
        assert 0 < stats(engine).drafted_tokens < 30


def test_a_draft_model_reads_a_long_prompt_bit_by_bit_and_only_if_that_can_pay(tiny, monkeypatch):
    run = DraftModel._run
    processed = []

    def counting_run(draft_model, sequences, ends):
        processed.append(ends[0] - draft_model._num_computed_tokens(sequences[0]))
        return run(draft_model, sequences, ends)

    monkeypatch.setattr(DraftModel, "_run", counting_run)
    config = {"model": tiny, "quantization": "int4"}
    params = {"logit_bias": {9: 100}}
    with inline(tiny, speculative_config=config, max_num_batched_tokens=64) as engine:
        engine.generate(random_prompt(900), params | {"max_tokens": 8})
        assert not processed
        engine.generate(random_prompt(900), {"logit_bias": {9: 50, EOS: 100}, "min_tokens": 25})
        assert max(processed) <= 64 + 7
        assert sum(processed) > 900
        before = stats(engine).accepted_drafts
        engine.generate("the", params | {"max_tokens": 40})  # the long prompt's cost does not stop this one
        assert stats(engine).accepted_drafts > before + 20


def test_a_full_batch_gets_no_drafts(tiny):
    params = {"max_tokens": 40, "logit_bias": {9: 100}}
    with inline(tiny, speculative_config={"method": "ngram"}) as engine:
        engine.generate([[9] * 9] * 16, params)
        assert stats(engine).drafted_tokens == 0
        engine.generate([9] * 9, params)
        assert stats(engine).accepted_drafts > 30


def test_across_processes_to_the_end_of_the_context(tiny):
    with Engine(tiny, max_model_len=50, speculative_config=f'{{"model": "{tiny}"}}') as engine:
        (result,) = engine.generate([9] * 9, {"logit_bias": {9: 100}})
        assert result.token_ids == [9] * 41
        assert result.finish_reason == "length"
        assert stats(engine).accepted_drafts > 0


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match=r"draft model cannot be used: its vocabulary has 500 tokens.* 421"):
        inline(tiny, speculative_config={"model": make_checkpoint(tmp_path, vocab_size=500)})
