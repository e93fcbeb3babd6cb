"""The kernels against the reference ops, and whole models against transformers."""

import logging.handlers

import torch

from support.triton_checks import CHECKS


def kernels(run):
    if not run.is_toy:
        run.report("the machine", f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    # The suite runs every one of them in the interpreter already.
    for name in ["rms_norm", "padding_writes_nowhere"] if run.is_toy else CHECKS:
        for dtype in run.dtypes:
            run.check(f"{name}, {dtype}", CHECKS[name], run.device, dtype)


def models(run):
    from support.checkpoints import make_checkpoint

    sizes = (
        {"num_hidden_layers": 1, "num_key_value_heads": 1}
        if run.is_toy
        else {"hidden_size": 384, "intermediate_size": 512}
    )
    for family, dtype in zip(["qwen3", "llama"], run.dtypes, strict=False):
        head_dim = 128 if family == "qwen3" else 64
        folder = make_checkpoint(
            run.scratch / family, family, dtype, head_dim=head_dim, initializer_range=0.05, **sizes
        )
        variants = {"graphs on": {}, "graphs off": {"enforce_eager": True}}
        if not run.is_toy:
            variants["250 requests"] = {"copies": 50, "max_num_seqs": 256, "enable_prefix_caching": False}
            variants["drafts"] = {"speculative_config": {"model": folder, "quantization": "int4"}}
        for name, settings in variants.items():
            run.check(f"{family}, {dtype}, {name}", match_transformers, run, folder, dtype, settings)
        run.check(f"{family}, {dtype}, --deterministic", same_bits_in_any_batch, run, folder)


def generate(run, folder, copies=1, **settings):
    from support.engines import inline, random_prompt

    lengths = (2, 5, 9) if run.is_toy else (1, 16, 33, 150, 700 // copies)
    prompts = [random_prompt(length, seed) for seed, length in enumerate(lengths * copies)]
    params = {"max_tokens": 2 if run.is_toy else 40, "seed": 1, "top_p": 0.9, "ignore_eos": True, "logprobs": 1}
    warnings = logging.handlers.BufferingHandler(1000)
    logging.getLogger("continuo.kernels").addHandler(warnings)
    sizes = {"kv_cache_tokens": 4096 * copies, "max_num_seqs": 4 if run.is_toy else 8}
    with inline(folder, **run.settings | sizes | settings) as engine:
        assert not warnings.buffer, warnings.buffer[0].getMessage()
        return engine.generate(prompts, params, use_tqdm=False)


def match_transformers(run, folder, dtype, settings):
    """The oracle is transformers in float32. Its own error in 16 bits sets the scale for ours."""
    from support.engines import largest_logprob_error, load_oracle, oracle_logprobs

    results = generate(run, folder, max_num_batched_tokens=256 * settings.get("copies", 1), **settings)
    results = results[:: 1 + len(results) // 12]
    exact, narrow = load_oracle(folder), load_oracle(folder, dtype)
    ours = max(largest_logprob_error(exact, result) for result in results)
    theirs = max((oracle_logprobs(narrow, r) - oracle_logprobs(exact, r)).abs().max().item() for r in results)
    outcome = f"logprob error {ours:.4f}; transformers' own {theirs:.4f}"
    assert ours <= 2 * theirs, outcome
    return outcome


def same_bits_in_any_batch(run, folder):
    from support.engines import answers

    alone = generate(run, folder, deterministic=True, max_num_seqs=1, enforce_eager=True)
    assert answers(generate(run, folder, deterministic=True, max_num_batched_tokens=57)) == answers(alone), (
        "they differ"
    )
