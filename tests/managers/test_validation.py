"""Nothing that the validator accepts harms the worker."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuo import Engine
from continuo.configs.errors import InvalidRequestError
from continuo.managers.sampling_params import PARAM_NAMES
from support.checkpoints import VOCAB_SIZE
from support.engines import assert_drained

LIMIT = 20  # more than a KV block, and than any text below needs
IDS = st.integers(-1, VOCAB_SIZE)
TEXT = st.text(st.characters(), max_size=4)
EDGES = [0, 1, -1, 2, -2, 20, 21, 1e-5, 1e-3, 1e3, 1e6, 1e-40, 0.5, 2**31 - 1, 2**31, -(2**63), 2**63, 2**64 - 1, 2**64]
NUMBERS = st.sampled_from(EDGES) | st.floats(0, 1) | st.floats() | st.integers()
ANYTHING = st.recursive(
    NUMBERS | st.booleans() | TEXT | st.none(), lambda inner: st.lists(inner, max_size=2), max_leaves=3
)
LIKELY = {
    "n": st.integers(1, 3),
    "logit_bias": st.dictionaries(IDS | IDS.map(str), st.sampled_from([-100, 100, 0.1, 1e9]), max_size=3),
    "stop": st.lists(TEXT, max_size=3),
    "stop_token_ids": st.lists(IDS, max_size=3),
    "cache_salt": TEXT,
}
FIELDS = st.sampled_from(PARAM_NAMES).flatmap(
    lambda name: st.tuples(st.just(name), LIKELY.get(name, st.sampled_from(EDGES) | st.booleans()) | ANYTHING)
)


@pytest.fixture(scope="module")
def fragile(tiny):
    with Engine(tiny, max_model_len=LIMIT, max_restarts=0, threads=1) as engine:
        yield engine


def is_bad_prompt(prompt):
    if isinstance(prompt, str):  # a short text always fits, and has at least a BOS
        return False
    return not 0 < len(prompt) <= LIMIT or min(prompt) < 0 or max(prompt) >= VOCAB_SIZE


def assert_answered(engine, result):
    assert result.outputs
    for output in result.outputs:
        assert output.finish_reason in ("stop", "length")
        assert len(result.prompt_token_ids) + len(output.token_ids) <= LIMIT
        assert all(0 <= token_id < VOCAB_SIZE for token_id in output.token_ids)
    msgspec.json.encode(result.outputs, enc_hook=lambda array: array.tolist())
    assert_drained(engine)


@settings(max_examples=250)
@given(st.lists(IDS, max_size=LIMIT + 1) | TEXT, st.lists(FIELDS, max_size=6).map(dict))
def test_a_request_is_refused_or_answered(fragile, prompt, params):
    while True:  # each refusal names a field, which is mended, so that every example reaches the worker
        try:
            (result,) = fragile.generate([prompt], params)
            break
        except InvalidRequestError as refusal:
            refused_field = refusal.param
        if refused_field == "prompt":
            assert is_bad_prompt(prompt)
            prompt = [5, 6]
        else:
            del params[refused_field]
    assert_answered(fragile, result)


@pytest.mark.parametrize("end", [0, 1], ids=["lowest", "highest"])
def test_the_ends_of_every_range_are_answered(fragile, end):
    """A validator that refused every parameter would pass the test above."""
    ranges = {
        "temperature": (1e-5, 1e6),
        "top_k": (-1, 2**64),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "repetition_penalty": (1e-3, 1e3),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
        "logit_bias": ({0: -100}, {VOCAB_SIZE - 1: 100}),
        "seed": (-(2**63), 2**64 - 1),
        "priority": (-(2**63), 2**63 - 1),
        "max_tokens": (1, 2**64),
        "min_tokens": (0, 2**64),
        "logprobs": (0, 20),
        "prompt_logprobs": (0, 20),
    }
    (result,) = fragile.generate([0, VOCAB_SIZE - 1], {name: ends[end] for name, ends in ranges.items()})
    assert result.token_ids
    assert_answered(fragile, result)
