"""A tiny config for each family that generates, with everything turned on that sets it apart."""

_WINDOW = {"sliding_window": 70}
_ORIGINAL = {"original_max_position_embeddings": 128}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, **_ORIGINAL}
_FACTORS = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 3.0, 8.0]}
_LONG = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.5, **_FACTORS, **_ORIGINAL}
_GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 10, "tie_word_embeddings": True, **_WINDOW}
_GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
_GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}

CONFIGS = {
    "llama": {"rope_parameters": _YARN, **_WINDOW},  # which it must ignore
    "mistral": _WINDOW,
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1, "rope_parameters": _YARN, **_WINDOW},
    "qwen3": {"head_dim": 24},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **_GEMMA},
    "gemma3_text": {"layer_types": list(_GEMMA_ROPES), "rope_parameters": _GEMMA_ROPES, **_GEMMA},
    "phi3": {"pad_token_id": 0, "rope_parameters": _LONG, **_ORIGINAL, **_WINDOW},
    "granite": _GRANITE,
    "gpt2": {"tie_word_embeddings": True, "num_key_value_heads": None, "num_attention_heads": 2},
    "granitemoe": _GRANITE | _EXPERTS,
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "mlp_only_layers": [0]},
    "mixtral": _EXPERTS | _WINDOW,
}
