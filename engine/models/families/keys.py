"""The fates of the config.json keys that several families share.

A key that is refused here is refused by the fast path alone: the model then runs through transformers, if it can.
A key that transformers neither declares nor reads for a family changes no answer there, and so none here.
The generation keys of an old config.json have their table in checkpoint/generation.py.
"""

from continuo.configs.fates import HONOURED, Fate, no_effect, refused


def honoured(*names: str) -> dict[str, Fate]:
    return dict.fromkeys(names, HONOURED)


TRAINING_ONLY = no_effect("only training reads it")
SAME_VALUES = no_effect("it chooses how the same values are computed")
NO_ENCODER = no_effect("cross-attention runs only on an encoder's output, and there is none")
ONLY_DRAFTS = no_effect("those layers only draft tokens")
NO_IMAGES = no_effect("images are refused for this family")
NO_VIDEO_OR_AUDIO = no_effect("videos and audio are refused")
_PROVENANCE = no_effect("it records where the file came from")
_EXTRA_OUTPUTS = no_effect("it chooses what else transformers returns")

ON_ANY_PATH = {  # these are checked for a model that runs through transformers, too
    "transformers_weights": refused("name the file model.safetensors, and remove this key", ("model.safetensors",)),
}
EVERY_MODEL = {
    **ON_ANY_PATH,
    **honoured("model_type", "architectures", "dtype", "torch_dtype", "quantization_config", "configuration_files"),
    **honoured("tie_word_embeddings", "eos_token_id", "pad_token_id", "id2label", "num_labels", "problem_type"),
    **honoured("sentence_transformers", "sbert_ce_default_activation_function"),
    **dict.fromkeys(["transformers_version", "_name_or_path"], _PROVENANCE),
    **dict.fromkeys(["output_hidden_states", "output_attentions", "return_dict", "use_cache"], _EXTRA_OUTPUTS),
    **dict.fromkeys(["initializer_range", "label2id"], TRAINING_ONLY),
    **dict.fromkeys(["chunk_size_feed_forward", "fusion_config"], SAME_VALUES),
    **dict.fromkeys(["_attn_implementation", "attn_implementation", "experts_implementation"], SAME_VALUES),
    "bos_token_id": no_effect("the tokenizer adds the first token"),
    "auto_map": no_effect("transformers' own class for the model_type is the reference"),
    "is_encoder_decoder": refused(unless=(False,)),
    "per_layer_config": refused(unless=({},)),
}
SIZES = honoured("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
ROTARY_DECODER = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("rope_parameters", "rope_theta", "rope_scaling"),
    **honoured("partial_rotary_factor", "original_max_position_embeddings"),
    **honoured("intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps", "is_causal"),
    "attention_dropout": TRAINING_ONLY,
}
LLAMA_LIKE = ROTARY_DECODER | honoured("hidden_act")
EXPERTS = {
    **honoured("num_local_experts", "num_experts_per_tok"),
    "output_router_logits": _EXTRA_OUTPUTS,
    "router_aux_loss_coef": TRAINING_ONLY,
}
GROUPED_EXPERTS = {
    **EXPERTS,
    **honoured("n_routed_experts", "n_shared_experts", "moe_intermediate_size"),
    **honoured("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
    **dict.fromkeys(["num_mtp_layers", "num_nextn_predict_layers"], ONLY_DRAFTS),
}
WRAPPER = EVERY_MODEL | honoured("text_config", "is_causal")

_UNREAD_ROPE_PARAMETERS = (
    *("finetuned", "attn_factor", "extrapolation_factor", "short_mscale", "long_mscale"),
    *("mrope_section", "mrope_interleaved", "max_position_embeddings"),
)
ROPE_PARAMETERS = {  # the keys inside `rope_parameters`, which transformers' functions turn into frequencies
    **honoured("rope_type", "type", "rope_theta", "factor", "partial_rotary_factor"),
    **honoured("original_max_position_embeddings", "attention_factor", "short_factor", "long_factor"),
    **honoured("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    **honoured("low_freq_factor", "high_freq_factor"),
    **dict.fromkeys(
        _UNREAD_ROPE_PARAMETERS,
        no_effect("transformers does not read it for these families"),
    ),
}
