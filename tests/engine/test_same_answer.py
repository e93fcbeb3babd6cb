"""The same request gives the same bits, whatever else is going on."""

import pytest

from continuo.kernels.cpu.library import supported_instruction_sets
from support.engines import answers, assert_drained, inline, random_prompt, stats

SHARED = random_prompt(270)
PROMPTS = [random_prompt(1), random_prompt(32, 1), SHARED, SHARED + random_prompt(9, 2), random_prompt(100, 3)]
PARAMS = [
    {"max_tokens": 70, "ignore_eos": True, "logprobs": 3, "seed": seed, **options}
    for seed, options in enumerate(
        [
            {"temperature": 0},
            {"n": 3, "top_k": 30, "top_p": 0.9},
            {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5},
            {"min_p": 0.02, "logit_bias": {7: 4}, "stop_token_ids": [7], "min_tokens": 40},
            {"temperature": 1.5, "stop": ["the", "e "], "min_tokens": 20},
        ]
    )
]


def run_alone(tiny, **settings):
    with inline(tiny, threads=1, max_num_seqs=1, enable_prefix_caching=False, **settings) as engine:
        return answers(engine.generate(PROMPTS, PARAMS))


@pytest.fixture(
    scope="module",
    params=[
        {"dtype": "float32"},
        {"quantization": "int8"},
        {"quantization": "int4", "kv_cache_dtype": "int8"},
        *({"dtype": "bfloat16", "kernels": isa} for isa in supported_instruction_sets()),
    ],
    ids=str,
)
def baseline(request, tiny):
    return request.param, run_alone(tiny, **request.param)


@pytest.mark.parametrize(
    ("threads", "overlap", "chunk"), [(1, False, 512), (2, False, 7), (2, True, 512), (3, True, 7), (3, False, 512)]
)
def test_batched_chunked_and_on_any_threads(tiny, baseline, threads, overlap, chunk):
    settings, expected = baseline
    with inline(tiny, threads=threads, max_num_batched_tokens=chunk, async_scheduling=overlap, **settings) as engine:
        assert answers(engine.generate(PROMPTS, PARAMS)) == expected


def test_with_a_warm_cache(tiny, baseline):
    settings, expected = baseline
    with inline(tiny, **settings) as engine:
        cold = engine.generate(PROMPTS, PARAMS)
        warm = engine.generate(PROMPTS, PARAMS)
    assert [result.num_cached_tokens for result in cold] == [0, 0, 0, 256, 0]
    assert [result.num_cached_tokens for result in warm] == [0, 16, 256, 272, 96]
    assert answers(warm) == expected


@pytest.mark.parametrize(("caching", "overlap"), [(False, False), (True, True)])
def test_when_preempted(tiny, baseline, caching, overlap):
    settings, expected = baseline
    with inline(
        tiny, kv_cache_tokens=400, enable_prefix_caching=caching, async_scheduling=overlap, **settings
    ) as engine:
        assert answers(engine.generate(PROMPTS, PARAMS)) == expected
        assert stats(engine).preemptions > 0
        assert_drained(engine)


def test_across_processes_and_beside_unseeded_requests(tiny, engine):
    results = engine.generate(PROMPTS * 2, PARAMS + [{"max_tokens": 30}] * len(PARAMS))
    assert answers(results[: len(PROMPTS)]) == run_alone(tiny)


def test_no_seed_means_fresh_entropy_and_choices_differ(tiny):
    outputs = []
    for params in ({}, {}, {"seed": 1, "n": 2}, {"seed": 2}):
        with inline(tiny) as engine:
            outputs += engine.generate("the", {"max_tokens": 20, "ignore_eos": True} | params)[0].outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 5
