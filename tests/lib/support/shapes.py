"""The shapes of published models."""

from continuo.configs.model import ModelShape


def shape(vocab, hidden, inner, layers, heads, kv_heads, head_dim, **flags):
    return ModelShape(
        vocab_size=vocab,
        hidden_size=hidden,
        intermediate_size=inner,
        num_layers=layers,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=8192,
        norm_eps=1e-6,
        rope_frequencies=tuple(1e4 ** (-2 * i / head_dim) for i in range(head_dim // 2)),
        **flags,
    )


QWEN3_0_6B = shape(151936, 1024, 3072, 28, 16, 8, 128, tied_embeddings=True, head_norm=True)
LLAMA_3_1_8B = shape(128256, 4096, 14336, 32, 32, 8, 128)
SMOLLM2_135M = shape(49152, 576, 1536, 30, 9, 3, 64, tied_embeddings=True)
WIDE_HEADS = shape(256000, 2304, 9216, 26, 8, 4, 256, attention_bias=True)  # Gemma 2 2B's sizes


def transformers_config(model):
    return {
        "model_type": "qwen3" if model.head_norm else "llama",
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
