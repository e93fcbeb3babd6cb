"""Models that run through transformers' own code, with its plain pass as the oracle."""

import logging

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForImageTextToText

from support.checkpoints import edit_json, make_adapter, make_checkpoint, random_model
from support.engines import assert_drained, inline, largest_logprob_error, load_oracle, random_prompt, stats
from support.families import CONFIGS

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 5}
PAGED = {
    "gpt_neox": {"num_key_value_heads": None},
    "opt": {"num_key_value_heads": None, "ffn_dim": 50, "word_embed_proj_dim": 72, "init_std": 0.15},
    "cohere2": {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"], "logit_scale": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "nemotron": {},
    "olmo2": {"sliding_window": 40},  # which it does not have
    "llama": {"hidden_act": "relu"},
    "gpt_oss": CONFIGS["gpt_oss"],
}
_INDEXER = {"index_topk": 40, "index_head_dim": 16, "index_n_heads": 16}  # it changes nothing in a short trial
WITH_THEIR_OWN_CACHE = {
    "mamba": {"state_size": 8},
    "bloom": {},
    # Bamba does not count positions from its cache.
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "deepseek_v32": CONFIGS["deepseek_v3"] | _INDEXER,
    "lfm2": CONFIGS["lfm2"],
    "phi3": CONFIGS["phi3"],  # LongRoPE, whose length the second prompt's reply crosses
}


def run(folder, caplog, prompts, **settings):
    options = {"dtype": "float32", "model_impl": "transformers", "max_num_batched_tokens": 100}
    with caplog.at_level(logging.INFO), inline(folder, **options | settings) as engine:
        results = engine.generate(prompts, GREEDY)
        assert_drained(engine)
    assert "the slower path" in caplog.text
    return results


@pytest.mark.parametrize("model_type", PAGED)
def test_plain_attention_runs_on_the_paged_cache(tmp_path, caplog, model_type):
    folder = make_checkpoint(tmp_path, model_type, **PAGED[model_type])
    oracle = load_oracle(folder)
    results = run(folder, caplog, [random_prompt(5), random_prompt(300), random_prompt(310)])
    assert max(largest_logprob_error(oracle, result) for result in results) < 1e-3
    assert results[2].num_cached_tokens > 0


@pytest.mark.parametrize("model_type", WITH_THEIR_OWN_CACHE)
def test_any_other_model_runs_on_its_own_cache(tmp_path, caplog, model_type):
    folder = make_checkpoint(tmp_path, model_type, **WITH_THEIR_OWN_CACHE[model_type])
    oracle = load_oracle(folder)
    results = run(folder, caplog, [random_prompt(5), random_prompt(125), random_prompt(150)])
    assert "its own cache" in caplog.text
    for result in results:
        for count, logprobs in enumerate(result.logprobs):  # a pass for each, since LongRoPE depends on its length
            with torch.no_grad():
                logits = oracle(torch.tensor([result.prompt_token_ids + result.token_ids[:count]])).logits
            expected = logits[0, -1].log_softmax(-1)
            assert max(abs(entry.logprob - expected[token]) for token, entry in logprobs.items()) < 1e-3


def test_a_model_with_its_own_cache_scores_takes_adapters_and_is_preempted(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "bloom")
    adapted = load_oracle(folder)
    adapter = make_adapter(tmp_path / "adapter", adapted, target_modules=["dense"])
    prompts = [random_prompt(length, length) for length in (20, 30, 140)]
    params = [GREEDY | {"max_tokens": 40, "prompt_logprobs": 0, "lora": lora} for lora in (None, "a", None)]
    settings = {"dtype": "float32", "lora_modules": {"a": str(adapter)}, "speculative_config": {"method": "ngram"}}
    with inline(folder, kv_cache_tokens=224, **settings) as engine:
        results = engine.generate(prompts, params)
        assert stats(engine).preemptions
    for result, oracle in zip(results, (load_oracle(folder), adapted.eval(), load_oracle(folder)), strict=True):
        assert largest_logprob_error(oracle, result) < 1e-3
        ids = result.prompt_token_ids
        expected = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        scores = [step[token].logprob for step, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)]
        assert scores == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_model_with_its_own_cache_embeds(tmp_path):
    folder = make_checkpoint(tmp_path, "bloom")
    prompt = random_prompt(150)
    with inline(folder, dtype="float32", runner="pooling", max_num_batched_tokens=64) as engine:
        (result,) = engine.embed([prompt])
    expected = AutoModel.from_pretrained(folder)(torch.tensor([prompt])).last_hidden_state[0, -1]
    assert result.embedding == pytest.approx((expected / expected.norm()).tolist(), abs=1e-4)


def test_the_text_model_of_any_wrapper_runs(tmp_path, caplog):
    text = AutoConfig.from_pretrained(make_checkpoint(tmp_path)).to_dict()
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    oracle = random_model(
        AutoConfig.for_model("llava", text_config=text, vision_config=tower), AutoModelForImageTextToText
    )
    oracle.save_pretrained(tmp_path)
    (result,) = run(tmp_path, caplog, [random_prompt(120)], model_impl="auto")
    assert largest_logprob_error(oracle, result) < 1e-3


def test_the_slower_path_takes_other_settings_too(tiny):
    settings = {"model_impl": "transformers", "quantization": "int8", "speculative_config": {"method": "ngram"}}
    with inline(tiny, **settings) as engine:
        (result,) = engine.generate([7, 8, 9] * 9, GREEDY | {"prompt_logprobs": 0})
        assert engine.client.model_config.family is None
    assert 0 < largest_logprob_error(load_oracle(tiny), result) < 0.3
    assert len(result.prompt_logprobs) == 27


def test_a_model_that_mixes_tokens_outside_its_cache_runs_with_none(tiny_copy, monkeypatch, caplog):
    from transformers.models.llama.modeling_llama import LlamaMLP

    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda module, x: forward(module, x.cumsum(1)))
    edit_json(tiny_copy / "config.json", hidden_act="relu")
    (result,) = run(tiny_copy, caplog, [random_prompt(20)])
    assert "no cache" in caplog.text
    assert largest_logprob_error(load_oracle(tiny_copy), result) < 1e-3


def test_a_publishers_spelling_of_the_class_is_taken(tmp_path, caplog):
    folder = make_checkpoint(tmp_path, "ernie4_5")
    edit_json(folder / "config.json", architectures=["Ernie4_5_ForCausalLM"])
    (result,) = run(folder, caplog, [random_prompt(9)], model_impl="auto")
    assert largest_logprob_error(load_oracle(folder), result) < 1e-3
