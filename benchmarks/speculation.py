"""Times one request at a time, with speculation and without: python benchmarks/speculation.py

Two engines take turns on the same requests, and their tokens must be equal.
"""

import inspect
import random
import statistics
import tempfile
import time

from servers import MODEL
from transformers import AutoConfig, AutoModelForCausalLM

from continuo import Engine

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
NGRAM = {"method": "ngram"}
DRAFT = {"model": MODEL}
ROUNDS = 2
QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Give me five tips for a job interview.",
    "Tell a short story about a lighthouse.",
]


def chat(text):
    return [{"role": "user", "content": text}]


def edits():
    """Yields requests to repeat real code with one change."""
    for function, old in ((statistics.median, "data"), (statistics.fmean, "total"), (random.Random.triangular, "low")):
        code = inspect.getsource(function)
        request = f"```python\n{code}```\nRename `{old}` to `value` in this code. Reply with the whole code."
        yield chat(request), {"temperature": 0, "max_tokens": 300}


def questions(temperature):
    return [(chat(text), {"temperature": temperature, "max_tokens": 128, "seed": 0}) for text in QUESTIONS]


def noise(turns, temperature=8.0):
    """Returns requests that draw evenly from 30 tokens, so that drafts are always on offer and hardly ever right."""
    bias = dict.fromkeys(range(1000, 1030), 100)
    params = {"temperature": temperature, "top_k": 30, "logit_bias": bias, "max_tokens": 128, "ignore_eos": True}
    return [(random.Random(turn).choices(list(bias), k=200), params | {"seed": turn}) for turn in range(turns)]


def timed(engine, prompt, params):
    began = time.perf_counter()
    tokens = [token for delta in engine.stream(prompt, params) for token in delta.token_ids]
    return time.perf_counter() - began, tokens


def compare(label, model, config, requests):
    options = {"log_level": "error", "enable_prefix_caching": False}
    with Engine(model, **options) as plain, Engine(model, speculative_config=config, **options) as drafting:
        ratios = []
        seconds = [0.0, 0.0]
        count = 0
        for turn, request in enumerate(requests * ROUNDS):
            order = 1 if turn % 2 else -1
            (slow, expected), (fast, tokens) = [timed(engine, *request) for engine in (plain, drafting)[::order]][
                ::order
            ]
            assert tokens == expected
            ratios.append(slow / fast)
            seconds = [seconds[0] + slow, seconds[1] + fast]
            count += len(tokens)
        stats = drafting.client.outputs.stats
    rates = " | ".join(f"{count / total:.0f}" for total in seconds)
    drafts = f"{stats.accepted_drafts:,} of {stats.drafted_tokens:,}"
    print(
        f"| {label} | {rates} | {seconds[0] / seconds[1]:.2f} | {statistics.median(ratios):.2f} | {drafts} |",
        flush=True,
    )


def main():
    print(
        "| Work | Plain, tokens/s | Speculating | Ratio | Median ratio | Drafts accepted |\n|---|---|---|---|---|---|"
    )
    compare("ngram, edits to code", MODEL, NGRAM, list(edits()))
    compare("ngram, questions", MODEL, NGRAM, questions(0))
    compare("ngram, drafts that miss", MODEL, NGRAM, noise(8))
    compare("135M for 360M, edits to code", LARGER, DRAFT, list(edits()))
    compare("135M for 360M, questions", LARGER, DRAFT, questions(0))
    compare("135M in int4 for 360M, questions", LARGER, DRAFT | {"quantization": "int4"}, questions(0))
    compare("the same at temperature 0.8", LARGER, DRAFT | {"quantization": "int4"}, questions(0.8))
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).save_pretrained(folder)
        compare("135M of random weights for 360M", LARGER, {"model": folder}, questions(0))
        compare("the same, with prompts of 200 tokens", LARGER, {"model": folder}, noise(4, temperature=0))


if __name__ == "__main__":
    main()
