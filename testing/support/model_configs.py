"""The configs of published models."""

from continuo.configs.model import Activation, Experts, ModelConfig, Rope


def make_config(vocab, hidden, inner, layers, heads, kv_heads, head_dim, **flags):
    return ModelConfig(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=8192,
        norm_eps=1e-6,
        rope=Rope(tuple(1e4 ** (-2 * i / head_dim) for i in range(head_dim // 2))),
        **flags,
    )


QWEN3_0_6B = make_config(151936, 1024, 3072, 28, 16, 8, 128, tied_embeddings=True, qk_norm=True)
LLAMA_3_1_8B = make_config(128256, 4096, 14336, 32, 32, 8, 128)
SMOLLM2_135M = make_config(49152, 576, 1536, 30, 9, 3, 64, tied_embeddings=True)
_GEMMA = {"family": "gemma2", "activation": Activation("gelu_tanh"), "attention_cap": 50.0, "logit_cap": 30.0}
GEMMA_2_2B = make_config(256000, 2304, 9216, 26, 8, 4, 256, windows=(4096, 0) * 13, **_GEMMA)
QWEN3_30B_A3B = make_config(151936, 2048, 6144, 48, 32, 4, 128, qk_norm=True, experts=Experts(128, 8, 768))
_GPT2 = {"family": "gpt2", "activation": Activation("gelu_tanh", False), "qkv_bias": True, "mlp_bias": True}
GPT2 = make_config(50257, 768, 3072, 12, 12, 12, 64, tied_embeddings=True, **_GPT2)


def transformers_config(model):
    kind = {"model_type": "qwen3" if model.qk_norm else "llama"}
    experts = model.experts
    if experts:
        kind = {"model_type": "qwen3_moe", "num_experts": experts.count, "num_experts_per_tok": experts.per_token}
        kind |= {"moe_intermediate_size": experts.intermediate_size, "norm_topk_prob": True}
    return kind | {
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_hidden_layers": model.num_layers,
        "num_attention_heads": model.num_heads,
        "num_key_value_heads": model.num_kv_heads,
        "head_dim": model.head_dim,
        "max_position_embeddings": model.max_positions,
        "tie_word_embeddings": model.tied_embeddings,
        "dtype": "bfloat16",
    }
