"""Checks on running engines, and transformers as the oracle."""

import random
import time

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from continuo import Engine


def inline(model, **settings):
    return Engine(model, orchestrator="inline", **settings)


def random_prompt(length, seed=0, vocab_size=400):
    rng = random.Random(seed)
    return [rng.randrange(4, vocab_size) for _ in range(length)]


def load_oracle(model, dtype=torch.float32):
    has_tower = hasattr(AutoConfig.from_pretrained(model), "vision_config")
    auto_class = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    return auto_class.from_pretrained(model, dtype=dtype, attn_implementation="eager").eval()


@torch.no_grad()
def oracle_logprobs(oracle, result):
    """Returns transformers' logprobs at each step of `result`, as [output tokens, vocabulary]."""
    ids = result.prompt_token_ids + result.token_ids[:-1]
    count = len(result.token_ids)
    logits = oracle(torch.tensor([ids]), logits_to_keep=count, use_cache=False).logits
    return logits[0, -count:].float().log_softmax(-1)  # some models ignore logits_to_keep


def largest_logprob_error(oracle, result):
    steps = zip(result.logprobs, oracle_logprobs(oracle, result), strict=True)
    return max(abs(entry.logprob - wanted[token].item()) for step, wanted in steps for token, entry in step.items())


def answers(results):
    """Returns all that must be identical between two runs."""
    return [result.outputs for result in results]


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def stats(engine):
    return engine.client.outputs.stats


def assert_drained(engine):
    """Waits until every process's request table is empty, and no KV block is held."""
    wait_until(lambda: not any(engine.client.sequence_counts().values()) and not stats(engine).blocks_in_use)


def children(engine):
    return {child["role"]: psutil.Process(child["pid"]) for child in engine.client.processes()}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
