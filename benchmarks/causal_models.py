"""Runs a tiny random checkpoint of every causal model in transformers, and compares it with transformers' plain pass.

python benchmarks/causal_models.py [MODEL_TYPE ...]

Configs are shrunk by the names of their keys. One that transformers cannot then build, save and run is skipped.
"""

import collections
import contextlib
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_OFFLINE": "1"}
sys.path.insert(0, str(Path(__file__).parents[1] / "testing"))

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.engines import inline, largest_logprob_error, random_prompt

MOST_PARAMETERS = 60e6
MOST_ERROR = 2e-3
SECONDS_EACH = 90
SIZES = {
    size: names.split()
    for size, names in {
        300: "vocab_size vocab_size_per_layer_input",
        64: "hidden_size d_model n_embd dim embed_dim embedding_dim word_embed_proj_dim emb_dim attention_hidden_size",
        48: """intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner
            moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp
            expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size""",
        16: """head_dim qk_rope_head_dim kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
            linear_value_head_dim mamba_d_state state_size ssm_state_size
            hidden_size_per_layer_input mamba_chunk_size chunk_size""",
        8: "qk_nope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
        4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads num_heads
            decoder_attention_heads num_key_value_heads linear_num_key_heads linear_num_value_heads mamba_n_heads""",
        2: "num_experts_per_tok moe_topk moe_k",
        1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id",
        0: "pad_token_id",
    }.items()
}
_HALF_ATTEND = {"layer_types": ["linear_attention", "full_attention"] * 2}
CHANGES = {  # where the sizes above are not enough
    **dict.fromkeys(["bailing_hybrid", "granitemoehybrid", "kimi_linear"], _HALF_ATTEND),
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 30},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "mimo_v2_flash": {"num_attention_heads": 8, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
}


def shrunk(config_class):
    """Returns the keywords that make a config small, for the keys that it has a number in."""
    default = config_class()
    stored = default.to_dict()
    options = {name: size for size, names in SIZES.items() for name in names if type(stored.get(name)) is int}
    for name in default.sub_configs:
        if isinstance(part := getattr(default, name, None), PreTrainedConfig):
            options[name] = shrunk(type(part)) | {"model_type": part.model_type}
    if "is_decoder" in stored:
        options["is_decoder"] = True
    return options | {name: 0.1 for name in ("initializer_range", "init_std") if name in stored}


def oracle_in(folder, model_type):
    config = CONFIG_MAPPING[model_type](**shrunk(CONFIG_MAPPING[model_type]) | CHANGES.get(model_type, {}))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    ids = torch.tensor([random_prompt(24, vocab_size=290)])
    with torch.no_grad():
        whole = oracle(ids, use_cache=False).logits[:, :12]
        if not torch.allclose(oracle(ids[:, :12], use_cache=False).logits, whole, atol=1e-3):
            raise ValueError("its plain pass is not causal")
    return oracle


def verdict_on(model_type):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CONTINUO_CACHE"] = folder
        try:
            oracle = oracle_in(folder, model_type)
        except Exception as error:
            return "skipped", repr(error)
        settings = {"dtype": "float32", "skip_tokenizer_init": True, "kv_cache_tokens": 256, "max_num_seqs": 4}
        settings["generation_config"] = "vllm"  # some default configs ask for beam search and the like
        prompts = [random_prompt(length, length, vocab_size=290) for length in (7, 50)]
        try:
            with inline(folder, threads=1, max_num_batched_tokens=32, log_level="error", **settings) as engine:
                results = engine.generate(
                    prompts, {"temperature": 0, "max_tokens": 5, "ignore_eos": True, "logprobs": 3}
                )
                path = "fast" if engine.client.model_config.family else "slow"
        except Exception as error:
            return "REFUSED" if isinstance(error, ValueError) else "CRASHED", str(error)
        error = max(largest_logprob_error(oracle, result) for result in results)
        return path if error < MOST_ERROR else "WRONG", f"{error:.1e}"


def main():
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for module in ("checkpoint.resolve", "worker.worker", "models.transformers_backend.build"):  # once, for every fork
        importlib.import_module(f"continuo.engine.{module}")
    importlib.import_module("transformers.models.llama.modeling_llama")
    counts = collections.Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = "CRASHED", "it gave no result in time"
        with multiprocessing.get_context("fork").Pool(1) as pool, contextlib.suppress(multiprocessing.TimeoutError):
            verdict, detail = pool.apply_async(verdict_on, [model_type]).get(SECONDS_EACH)
        counts[verdict] += 1
        print(f"{model_type:28} {verdict:8} {' '.join(detail.split())[:200]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    sys.exit(any(verdict.isupper() for verdict in counts))


if __name__ == "__main__":
    main()
