"""Nothing that the validator accepts harms the worker."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuo import Engine
from continuo.managers.sampling_params import PARAM_NAMES
from support.checkpoints import VOCAB_SIZE
from support.engines import assert_drained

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
    with Engine(tiny, max_model_len=40, max_restarts=0) as engine:
        yield engine


@settings(max_examples=400)
@given(st.lists(IDS, max_size=41) | TEXT, st.lists(FIELDS, max_size=6).map(dict))
def test_a_request_is_refused_or_answered(fragile, prompt, params):
    while True:  # each refusal names a field; without it, the rest get their turn
        try:
            (result,) = fragile.generate([prompt], params)
            break
        except ValueError as refusal:
            if refusal.param == "prompt":
                return
            del params[refusal.param]
    for output in result.outputs:
        assert output.finish_reason in ("stop", "length")
        assert len(result.prompt_token_ids) + len(output.token_ids) <= 40
        assert all(0 <= token_id < VOCAB_SIZE for token_id in output.token_ids)
    msgspec.json.encode(result.outputs)
    assert_drained(fragile)
