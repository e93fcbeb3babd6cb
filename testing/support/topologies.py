"""Engines with several workers, built from the example configs."""

from pathlib import Path

from continuo import Engine
from support.engines import answers, assert_drained, inline, random_prompt, wait_until

CONFIGS = Path(__file__).parents[2] / "configs"
_COMMON = {"max_tokens": 12, "ignore_eos": True, "seed": 1}
_FEATURES = [
    {"temperature": 0},
    {"n": 3, "logprobs": 2, "temperature": 3},  # stray bytes
    {"prompt_logprobs": 1, "repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"max_tokens": 1},
    {"max_tokens": 0},
    {"regex": "[a-z]{20}", "ignore_eos": False},
    {"allowed_token_ids": [70], "stop": ["c", "ccc"]},  # a stop string at the very first token
    {"allowed_token_ids": [70], "stop": "ccc", "n": 2},  # one that begins there
    {"allowed_token_ids": [2, 70], "ignore_eos": False, "n": 8},  # EOS, for some at once
    {"allowed_token_ids": [2, 70], "ignore_eos": False, "min_tokens": 3},
]
PROMPTS = [random_prompt(length, length) for length in (5, 16, 17, 31, 32, 33, 100, 48, 64, 300)]
PARAMS = [_COMMON | features for features in _FEATURES]


def from_example(name, model, **settings):
    return Engine(model, config=CONFIGS / f"{name}.yaml", **settings)


def everything(engine, prompts=PROMPTS, params=PARAMS):
    """Returns the answers to requests that use every feature which a topology could disturb."""
    results = engine.generate(prompts, params)
    return answers(results), [result.prompt_logprobs for result in results]


def alone(model, work=everything, **settings):
    """Returns what the work gives on one worker in this process."""
    with inline(model, **settings) as engine:
        return work(engine)


def workers(engine):
    return {worker["name"]: worker for worker in engine.client.workers()}


def assert_all_free(engine):
    assert_drained(engine)
    held = ("running", "waiting", "inbound", "pending_tokens", "kv_usage", "slots_in_use")
    wait_until(lambda: not any(worker[name] for worker in workers(engine).values() for name in held))
