"""Logprobs of the prompt."""

import pytest
import torch

from continuo.engine.worker.runner.runner import ModelRunner
from support.engines import inline, load_oracle, random_prompt, stats

LENGTHS = (1, 2, 16, 33, 300)


def test_scores_match_transformers_cold_and_warm(engine, tiny):
    prompts = [random_prompt(length, 50 + length) for length in LENGTHS]
    oracle = load_oracle(tiny)
    cold = engine.generate(prompts, {"prompt_logprobs": 3, "max_tokens": 0})
    warm = engine.generate(prompts, {"prompt_logprobs": 3, "max_tokens": 2, "ignore_eos": True, "n": 2})
    assert [result.prompt_logprobs for result in cold] == [result.prompt_logprobs for result in warm]
    assert {len(result.token_ids) for result in cold} == {0}
    assert {result.finish_reason for result in cold} == {"length"}
    assert {len(result.token_ids) for result in warm} == {2}
    assert {result.logprobs for result in cold + warm} == {None}
    for prompt, result in zip(prompts, cold, strict=True):
        with torch.no_grad():
            wanted = oracle(torch.tensor([prompt])).logits[0].log_softmax(-1)
        first, *steps = result.prompt_logprobs
        assert first is None
        assert [next(iter(step)) for step in steps] == prompt[1:]
        for step, row in zip(steps, wanted, strict=False):
            assert {1, 2, 3} <= {entry.rank for entry in step.values()}
            assert [entry.logprob for entry in step.values()] == pytest.approx(row[list(step)].tolist(), abs=0.02)


def test_scoring_a_generation_gives_its_own_logprobs(engine):
    (made,) = engine.generate([5, 6], {"max_tokens": 40, "logprobs": 2, "seed": 0, "ignore_eos": True})
    params = {"prompt_logprobs": 2, "max_tokens": 1, "logit_bias": {7: 100}, "repetition_penalty": 2, "logprobs": 0}
    (scored,) = engine.generate([5, 6, *made.token_ids], params)
    assert scored.prompt_logprobs[2:] == made.logprobs
    assert scored.token_ids == [7]
    assert len(scored.logprobs[0]) == 1


def test_a_prompt_that_fills_the_context_is_scored(engine):
    (result,) = engine.generate(random_prompt(engine.max_model_len), {"prompt_logprobs": 0, "max_tokens": 1})
    assert len(result.prompt_logprobs) == engine.max_model_len
    assert result.token_ids == []


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 400, "max_num_batched_tokens": 23, "async_scheduling": True},
        {"max_num_seqs": 3, "max_num_batched_tokens": 1000, "speculative_config": {"method": "ngram"}},
    ],
)
def test_scores_are_the_same_in_any_batch_and_come_in_slices(engine, tiny, settings, monkeypatch):
    prompts = [random_prompt(length, length % 7) for length in (5, 12, *LENGTHS, 290, 100)]
    params = [
        {
            "prompt_logprobs": None if i % 3 == 1 else 2,
            "max_tokens": 0 if i % 4 == 3 else 90,
            "seed": 1,
            "priority": -i,
            "regex": "(the fox ){40}" if i % 2 else None,
            "ignore_eos": True,
        }
        for i in range(len(prompts))
    ]
    expected = engine.generate(prompts, params)
    sample = ModelRunner.sample
    logit_rows = []

    def counting_sample(runner, step, batch, logits, masks=None):
        logit_rows.append(len(logits))
        return sample(runner, step, batch, logits, masks)

    monkeypatch.setattr(ModelRunner, "sample", counting_sample)
    with inline(tiny, **settings) as other:
        results = other.generate(prompts, params)
        assert stats(other).preemptions or stats(other).drafted_tokens
    for result, wanted in zip(results, expected, strict=True):
        assert result.prompt_logprobs == wanted.prompt_logprobs
        assert result.outputs == wanted.outputs
    assert max(logit_rows) <= 128
