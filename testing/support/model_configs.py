"""The configs of published models, as transformers has them, and as we describe them."""

from pathlib import Path

from transformers import AutoConfig

from continuo.engine.checkpoint.architecture import ModelOverrides, read_model_config


def sized(model_type, vocab, hidden, inner, layers, heads, kv_heads, head_dim, **more):
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        **more,
    }


def described(config):
    return read_model_config(Path("no such folder"), AutoConfig.for_model(**config), ModelOverrides())


_TIED = {"tie_word_embeddings": True}
_QWEN3_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}

QWEN3_0_6B = sized("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, **_TIED)
QWEN3_30B_A3B = sized("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, 128, **_QWEN3_EXPERTS)
QWEN3_5_0_8B = sized("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16, **_TIED)
LLAMA_3_1_8B = sized("llama", 128256, 4096, 14336, 32, 32, 8, 128)
SMOLLM2_135M = sized("llama", 49152, 576, 1536, 30, 9, 3, 64, **_TIED)
GEMMA_2_2B = sized("gemma2", 256000, 2304, 9216, 26, 8, 4, 256)
GEMMA_3_1B = sized("gemma3_text", 262144, 1152, 6912, 26, 4, 1, 256, sliding_window=512, **_TIED)
GPT2 = {"model_type": "gpt2", "n_positions": 8192}

# transformers' defaults are a published model's sizes. These turn on what the defaults leave out.
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_GEMMA4_SHARING = {"num_kv_shared_layers": 18, "use_double_wide_mlp": True}
_NOT_BY_DEFAULT = {
    "gemma4_text": _GEMMA4_EXPERTS | _GEMMA4_SHARING | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16, "mamba_d_state": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "glm4_moe": {"head_dim": 128, "use_qk_norm": True},
}


def published(model_type):
    return {"model_type": model_type} | _NOT_BY_DEFAULT.get(model_type, {})
