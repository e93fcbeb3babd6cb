"""A value other than the default for each config key that the fast path takes."""

from support.families import CONFIGS

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
# Every family is given those of the others too.
VALUES = {
    **{"hidden_act": "gelu", "hidden_activation": "silu", "activation_function": "gelu", "n_inner": 48},
    **{"rms_norm_eps": 0.1, "layer_norm_eps": 0.1, "layer_norm_epsilon": 0.1, "type_vocab_size": 3},
    **{"attention_bias": True, "mlp_bias": True, "head_dim": 8, "num_key_value_heads": 1},
    **{"sliding_window": 7, "use_sliding_window": True, "max_window_layers": 1},
    "layer_types": ["full_attention", "sliding_attention"],
    **{"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "original_max_position_embeddings": 32},
    **{"query_pre_attn_scalar": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    **{"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5},
    **{"num_local_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 40, "norm_topk_prob": True},
    **{"decoder_sparse_step": 2, "mlp_only_layers": [0], "router_jitter_noise": 0.5, "router_aux_loss_coef": 0.5},
    **{"scale_attn_weights": False, "reorder_and_upcast_attn": True, "pretraining_tp": 2, "use_cache": False},
    **dict.fromkeys(["attention_dropout", "resid_pdrop", "embd_pdrop", "attn_pdrop", "summary_first_dropout"], 0.5),
    **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"], 0.5),
    **{"summary_type": "mean", "summary_use_proj": False, "summary_activation": "tanh"},
    **{"summary_proj_to_labels": False, "output_router_logits": True, "output_hidden_states": True},
    **{"tie_word_embeddings": True, "chunk_size_feed_forward": 1, "problem_type": "regression"},
    **{"norm_eps": 0.1, "norm_bias": True, "local_attention": 6, "relative_attention_num_buckets": 40},
    **{"classifier_activation": "silu", "classifier_pooling": "mean", "classifier_bias": True, "decoder_bias": False},
    **{"cls_token_id": 3, "sep_token_id": 4, "sparse_prediction": True, "sparse_pred_ignore_index": 5},
    **dict.fromkeys(["embedding_dropout", "mlp_dropout", "hidden_dropout", "initializer_cutoff_factor"], 0.5),
    **{"deterministic_flash_attn": True, "no_rope_layer_interval": 2, "swiglu_alpha": 1.2, "qk_scale_factor": 2.0},
    **{"n_shared_experts": 2, "first_k_dense_replace": 0, "num_mtp_layers": 2, "rope_interleave": False},
    **{"linear_conv_kernel_dim": 3, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.5, "use_expert_bias": False},
    **{"position_embedding_type": "absolute", "mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_n_groups": 2},
    **{"mamba_d_conv": 3, "mamba_expand": 3, "mamba_chunk_size": 8, "chunk_size": 8, "conv_kernel": 3, "expand": 3},
    **{"mamba_hidden_act": "gelu", "mlp_hidden_act": "silu", "use_conv_bias": False, "use_mamba_kernels": False},
    **{"time_step_min": 0.01, "time_step_max": 0.2, "time_step_floor": 0.01, "rescale_prenorm_residual": False},
    **{"residual_in_fp32": True, "mamba_ssm_cache_dtype": "float16", "moe_shared_expert_overlap": False},
    **{"num_logits_to_keep": 2, "num_nextn_predict_layers": 1, "mtp_layers_block_type": ["full_attention"]},
    **{"id2label": {0: "a"}, "label2id": {"a": 0}},
}

_GROUPS = {"num_local_experts": 9, "n_routed_experts": 9}
_LATENT = {"num_key_value_heads": 4, "head_dim": 8, **_GROUPS}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_CONV = {"layer_types": ["conv", "full_attention"]}
_BY_LAYER_TYPE = dict.fromkeys(VALUES["layer_types"], VALUES["rope_parameters"])
# Where a family takes a key in its own way.
_OWN_VALUES = {
    "gemma3_text": {"rope_parameters": {"full_attention": VALUES["rope_parameters"]}},
    "gemma4_text": {
        "layer_types": CONFIGS["gemma4_text"]["layer_types"],
        "rope_parameters": _BY_LAYER_TYPE,
        "use_bidirectional_attention": "vision",
    },
    "distilbert": {"hidden_dim": 48, "activation": "silu", "sinusoidal_pos_embds": True}
    | dict.fromkeys(["dropout", "qa_dropout", "seq_classif_dropout"], 0.5),
    "modernbert": {"rope_parameters": _BY_LAYER_TYPE, "head_dim": None},
    "ministral3": {"rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}},
    "muse_glimmer_text": {"layer_rope_theta": [0, 7.0]},
    "deepseek_v3": _LATENT,
    "glm4_moe": _GROUPS,
    "glm4_moe_lite": _LATENT | {"mlp_layer_types": ["sparse", "dense"], "rope_interleave": True},
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], _HYBRID),
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope"},
    "nemotron_h": _GROUPS | {"layer_types": CONFIGS["nemotron_h"]["layers_block_type"]},
    "lfm2": _CONV | {"block_auto_adjust_ff_dim": True, "full_attn_idxs": [0]},
    "lfm2_moe": _CONV,
}
# The default sizes of these families' own parts are too large to test with.
_RESIZED = (
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "deepseek_v3", "glm4_moe", "glm4_moe_lite"),
    *("nemotron_h", "granitemoehybrid", "lfm2", "lfm2_moe", "smollm3", "gpt_oss", "muse_glimmer_text"),
    "qwen3_vl_moe_text",
)


def small_sizes(family):
    """Returns what a small model of the family needs, beside the common sizes."""
    if family not in _RESIZED:
        return {}
    sizes = CONFIGS[family] | {"num_key_value_heads": 4 if "kv_lora_rank" in CONFIGS[family] else 2}
    return sizes | ({"vocab_size_per_layer_input": 96} if family == "gemma4_text" else {})


def values_for(family):
    return VALUES | _OWN_VALUES.get(family, {})
