"""Each family, and models that run through transformers' own code, with transformers as the oracle."""

import copy
import dataclasses
import importlib
import logging
import pkgutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from continuo.engine.models.families import FAMILIES, WRAPPERS
from continuo.engine.worker import builder
from continuo.kernels.reference import ReferenceOps
from support.checkpoints import edit_json, make_checkpoint
from support.engines import answers, inline, largest_logprob_error, load_oracle, random_prompt, stats
from support.families import CONFIGS

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 5}


def prefill_on_the_reference(monkeypatch):
    """Has the reference ops compute all but a long prompt's last tokens, since Triton's interpreter is too slow."""
    load = builder.load_model

    def load_both(settings, files, platform, *rest):
        loaded = load(settings, files, platform, *rest)
        triton_forward = loaded.model.forward
        plain = copy.copy(platform)
        plain.ops = ReferenceOps(torch.float32)
        reference = load(settings, files, plain, *rest).model

        def forward(batch, state):
            if batch.sizes[0] < 8:
                return triton_forward(batch, state)
            caches = [dataclasses.replace(cache, data=cache.data.permute(0, 3, 1, 2, 4)) for cache in state.caches]
            return reference.forward(batch, dataclasses.replace(state, caches=caches))

        loaded.model.forward = forward
        return loaded

    monkeypatch.setattr(builder, "load_model", load_both)


def test_every_family_file_is_registered():
    package = importlib.import_module("continuo.engine.models.families")
    files = [
        importlib.import_module(f"{package.__name__}.{file.name}") for file in pkgutil.iter_modules(package.__path__)
    ]
    model_types = [model_type for file in files for model_type in getattr(file, "FAMILIES", ())]
    assert sorted(model_types) == sorted(FAMILIES | WRAPPERS)


def test_every_decoder_has_a_row():
    assert set(CONFIGS) == {name for name, family in FAMILIES.items() if not family.is_encoder}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about masked lanes
@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_matches_transformers(tmp_path, monkeypatch, family, kernels):
    """Past its window, and past the length that its RoPE was scaled from."""
    length = 900
    params = GREEDY
    settings = {}
    if kernels == "triton":
        pytest.importorskip("triton")
        prefill_on_the_reference(monkeypatch)
        length = 202
        params = GREEDY | {"max_tokens": 2}
        settings = {"max_num_batched_tokens": 200, "enforce_eager": True, "kv_cache_tokens": 1024}
    folder = make_checkpoint(tmp_path, family, **CONFIGS[family])
    with inline(folder, dtype="float32", kernels=kernels, **settings) as engine:
        assert engine.client.model_config.family == family
        (result,) = engine.generate(random_prompt(length), params)
    assert largest_logprob_error(load_oracle(folder), result) < 1e-3


def test_the_text_of_a_gemma_3_that_also_sees(tmp_path):
    text = AutoConfig.from_pretrained(make_checkpoint(tmp_path, "gemma3_text", **CONFIGS["gemma3_text"]))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text.to_dict(), vision_config=vision, initializer_range=0.15)
    oracle = AutoModelForImageTextToText.from_config(config).eval()
    oracle.save_pretrained(tmp_path)
    with inline(tmp_path, dtype="float32") as engine:
        assert largest_logprob_error(oracle, engine.generate(random_prompt(200), GREEDY)[0]) < 1e-3


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize("family", ["granitemoe", "gemma2"])
def test_the_same_request_gets_the_same_answer(tmp_path, family, quantization):
    folder = make_checkpoint(tmp_path, family, torch.bfloat16, **CONFIGS[family])
    prompts = [random_prompt(length, length) for length in (3, 40, 150, 300)] * 2
    params = {"max_tokens": 60, "seed": 1, "ignore_eos": True, "logprobs": 2}
    with inline(folder, quantization=quantization, max_num_seqs=1, threads=1) as engine:
        alone = answers(engine.generate(prompts, params))
    tight = {"kv_cache_tokens": 400, "max_num_batched_tokens": 37, "speculative_config": {"model": folder}}
    with inline(folder, quantization=quantization, **tight) as engine:
        assert answers(engine.generate(prompts, params)) == alone
        assert stats(engine).preemptions


OTHERS = {
    "gpt_neox": {"num_key_value_heads": None},
    "opt": {"num_key_value_heads": None, "ffn_dim": 50, "word_embed_proj_dim": 72, "init_std": 0.15},
    "cohere2": {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "nemotron": {},
    "olmo2": {"sliding_window": 40},  # which it does not have
    "llama": {"hidden_act": "relu"},
}


@pytest.mark.parametrize("model_type", OTHERS)
def test_other_models_run_through_transformers(tmp_path, caplog, model_type):
    folder = make_checkpoint(tmp_path, model_type, **OTHERS[model_type])
    prompts = [random_prompt(5), random_prompt(300), random_prompt(310)]
    oracle = load_oracle(folder)
    with caplog.at_level(logging.INFO), inline(folder, dtype="float32", max_num_batched_tokens=100) as engine:
        results = engine.generate(prompts, GREEDY)
    assert max(largest_logprob_error(oracle, result) for result in results) < 1e-3
    assert results[2].num_cached_tokens > 0
    assert "the slower path" in caplog.text


def test_the_slower_path_takes_other_settings_too(tiny):
    settings = {"model_impl": "transformers", "quantization": "int8", "speculative_config": {"method": "ngram"}}
    with inline(tiny, **settings) as engine:
        (result,) = engine.generate([7, 8, 9] * 9, GREEDY | {"prompt_logprobs": 0})
        assert engine.client.model_config.family is None
    assert 0 < largest_logprob_error(load_oracle(tiny), result) < 0.3
    assert len(result.prompt_logprobs) == 27


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("mamba", {}, "MambaForCausalLM is not supported"),
        ("bloom", {}, "BloomForCausalLM is not supported"),
        (
            "gpt_oss",
            {"num_local_experts": 2, "num_experts_per_tok": 1},
            "GptOssForCausalLM cannot .* needs attention sinks",
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "Lfm2ForCausalLM is not supported: .*'conv'"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, model_type, config, message):
    with pytest.raises(ValueError, match=message):
        inline(make_checkpoint(tmp_path, model_type, **config))


def test_a_model_that_mixes_tokens_in_secret_is_refused(tiny_copy, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda module, x: forward(module, x.cumsum(1)))
    edit_json(tiny_copy / "config.json", hidden_act="relu")
    with pytest.raises(ValueError, match="LlamaForCausalLM cannot run on a paged cache: its tokens affect"):
        inline(tiny_copy)
