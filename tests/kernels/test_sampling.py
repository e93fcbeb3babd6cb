import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from continuo.kernels.cpu.library import supported_instruction_sets
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.reference import ReferenceOps
from continuo.kernels.sampling import NO_TOKEN
from support.batches import check_masks_and_scores, sample

REFERENCE = ReferenceOps(torch.float32)
NATIVE = [CpuOps(torch.float32, 2, isa) for isa in supported_instruction_sets()]
every_back_end = pytest.mark.parametrize("ops", [REFERENCE, *NATIVE], ids=lambda ops: ops.name)


def random_logits(rows, vocab_size, seed=0):
    return 3 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=150)
@given(
    vocab_size=st.sampled_from([23, 64, 1001, 5000]),
    seed=st.integers(0, 1000),
    tied=st.booleans(),
    params=st.fixed_dictionaries(
        {"logprobs": st.sampled_from([0, 1, 20])},
        optional={
            "temperature": st.sampled_from([0.0, 1e-4, 0.7, 50.0]),
            "top_k": st.sampled_from([1, 2, 20, 900]),
            "top_p": st.sampled_from([0.0, 0.31, 0.93]),
            "min_p": st.sampled_from([0.05, 1.0]),
            "repetition_penalty": st.sampled_from([0.5, 1.3]),
            "presence_penalty": st.sampled_from([-2.0, 1.0]),
            "frequency_penalty": st.sampled_from([-2.0, 0.5]),
            "logit_bias": st.dictionaries(st.integers(0, 22), st.sampled_from([-100.0, 5.0]), max_size=3),
            "min_tokens": st.integers(0, 8),
            "stop_token_ids": st.just((1, 4, 9)),
        },
    ),
)
def test_native_sampling_equals_the_reference(vocab_size, seed, tied, params):
    logits = random_logits(4, vocab_size, seed)
    arguments = (logits.round() if tied else logits, [1, 2, 3, 3, 4, 4, 4, 1], 3, range(seed, seed + 4))
    expected = sample(REFERENCE, *arguments, **params)
    for ops in NATIVE:
        records = sample(ops, *arguments, **params)
        for field in ("token_id", "rank", "top_ids"):
            assert records[field].tolist() == expected[field].tolist()
        for field in ("logprob", "top_logprobs"):
            np.testing.assert_allclose(records[field], expected[field], atol=1e-5)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"), [(1, 50, 1, 0), (2, 12, 0.8, 0), (3, 50, 0.7, 0), (1.5, 50, 1, 0.1)]
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p, min_p):
    logits = random_logits(1, 50)
    draws = 6000
    warped = logits
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        warped = warper(None, warped)
    expected = warped.softmax(-1)[0].numpy() * draws
    records = sample(
        NATIVE[-1], logits.repeat(draws, 1), temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p
    )
    counts = np.bincount(records["token_id"], minlength=50)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) < 4 * np.sqrt(expected) + 2).all()


def test_the_noise_is_fresh_at_each_position():
    picks = [sample(NATIVE[-1], torch.zeros(1, 4), [0] * length)["token_id"][0] for length in range(1, 401)]
    assert np.bincount(picks).min() > 70


@every_back_end
def test_penalties_count_what_they_should(ops):
    def pick(logits, **params):  # token 0 is in the prompt; 1 was generated twice, and 2 once
        return sample(ops, torch.tensor([logits]), [0, 1, 1, 2], temperature=0, **params)["token_id"][0]

    assert pick([2.0, 2.0, 2.0, 1.1], repetition_penalty=2) == 3
    assert pick([-1.0, -1.0, -1.0, -1.9], repetition_penalty=2) == 3
    assert pick([1.1, 2.0, 2.0, 1.0], presence_penalty=1) == 0
    assert pick([0.0, 2.5, 2.0, 0.0], presence_penalty=1) == 1
    assert pick([0.0, 2.5, 2.0, 0.0], frequency_penalty=1) == 2
    assert pick([0.0, 0.0, 1.0, 9.0], min_tokens=4, stop_token_ids=(3,)) == 2
    assert pick([0.0, 0.0, 1.0, 9.0], min_tokens=3, stop_token_ids=(3,)) == 3


@every_back_end
@pytest.mark.parametrize("params", [{"top_p": 0.0}, {"top_k": 1}, {"min_p": 1.0}, {"temperature": 1e-4}])
def test_extreme_filters_keep_the_best_token_and_its_own_logprob(ops, params):
    logits = random_logits(8, 300)
    records = sample(ops, logits, logprobs=5, **params)
    assert records["token_id"].tolist() == logits.argmax(1).tolist()
    np.testing.assert_allclose(records["top_logprobs"][:, :5], logits.log_softmax(1).topk(5).values, atol=1e-5)


@every_back_end
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_of_bad_logits_is_flagged_alone(ops, temperature):
    logits = random_logits(4, 100)
    logits[0, 37] = torch.nan
    logits[1, 99] = torch.inf
    logits[2] = -torch.inf
    logits[3, 1:] = -torch.inf
    records = sample(ops, logits, temperature=temperature, top_k=5, top_p=0.9, logprobs=2)
    assert records["token_id"].tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 0]


@pytest.mark.parametrize("ops", NATIVE, ids=lambda ops: ops.name)
@pytest.mark.parametrize("vocab_size", [64, 1001])
def test_masks_bound_the_draw_and_prompt_tokens_are_scored(ops, vocab_size):
    check_masks_and_scores(ops, REFERENCE, random_logits(3, vocab_size))
