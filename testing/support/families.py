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
_ATTENDS_SECOND = {"layer_types": ["linear_attention", "full_attention"]}
_PARTIAL = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12}
_DELTA_NET |= {"linear_value_head_dim": 10, "head_dim": 24, "rope_parameters": _PARTIAL, **_ATTENDS_SECOND}
_QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
_SHARED_EXPERT = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}
_GROUPS = {"n_routed_experts": 6, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2}
_GROUPS |= {"moe_intermediate_size": 40, "routed_scaling_factor": 1.5}
_LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 20,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
_CONV = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4, "head_dim": 16}
_GEMMA4 |= {"global_head_dim": 32, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "initializer_range": 0.05}
_GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0, **_WINDOW}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 421, "tie_word_embeddings": True}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 40}
_NEMOTRON = {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "head_dim": 16, "n_groups": 2}
_NEMOTRON |= {"mamba_num_heads": 4, "mamba_head_dim": 10, "ssm_state_size": 12, "use_bias": True, "mlp_bias": True}
_NEMOTRON |= {"moe_shared_expert_intermediate_size": 24, "moe_latent_size": 32, **_GROUPS}
_GRANITE_4 = {"mamba_n_heads": 4, "mamba_d_state": 12, "shared_intermediate_size": 24, **_ATTENDS_SECOND}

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
    "ministral3": {"head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "pad_token_id": 0, **_WINDOW},
    "gpt_oss": {"head_dim": 16, "swiglu_limit": 1.0, "rope_parameters": _YARN, **_EXPERTS, **_WINDOW},
    "qwen3_vl_text": {"head_dim": 24},
    "qwen3_vl_moe_text": _QWEN_EXPERTS | {"head_dim": 24},
    "qwen3_next": _DELTA_NET | _SHARED_EXPERT | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_EXPERT,
    "gemma4_text": _GEMMA4,
    "muse_glimmer_text": {"head_dim": 16, "output_multiplier": 0.7, "post_norm_eps": 0.1, **_WINDOW},
    "deepseek_v3": _LATENT
    | _GROUPS
    | {"first_k_dense_replace": 1, "q_lora_rank": 24, "rope_parameters": _YARN | {"mscale_all_dim": 1.0}},
    "glm4_moe": _GROUPS | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT | _GROUPS | {"q_lora_rank": None, "rope_interleave": False},
    "minimax_m2": _EXPERTS | {"head_dim": 16, "rope_parameters": _PARTIAL},
    "nemotron_h": _NEMOTRON,
    "granitemoehybrid": _GRANITE | _EXPERTS | _GRANITE_4,
    "lfm2": _CONV | {"block_multiple_of": 8},
    "lfm2_moe": _CONV | _QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
}
