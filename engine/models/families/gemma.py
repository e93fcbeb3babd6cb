"""Gemma 2 and 3, which have four norms in a layer, scaled embeddings and capped logits."""

from dataclasses import replace
from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.engine.models.families.base import Family, Fields, Wrapper
from continuo.engine.models.families.keys import ROTARY_DECODER, WRAPPER, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

_NO_IMAGES = no_effect("images are refused for this family")
_GEMMA2_KEYS = {
    **ROTARY_DECODER,
    **honoured("hidden_activation", "attention_bias", "query_pre_attn_scalar", "sliding_window", "layer_types"),
    **honoured("attn_logit_softcapping", "final_logit_softcapping"),
    "use_bidirectional_attention": refused(unless=(False,)),
}
_GEMMA3_TEXT_KEYS = {
    **_GEMMA2_KEYS,
    **honoured("sliding_window_pattern", "_sliding_window_pattern", "rope_local_base_freq"),
    "attn_logit_softcapping": no_effect("transformers' Gemma 3 never applies it"),
}
_GEMMA3_KEYS = {
    **WRAPPER,
    **dict.fromkeys(["vision_config", "mm_tokens_per_image", "image_token_index", "image_token_id"], _NO_IMAGES),
    **dict.fromkeys(["boi_token_index", "eoi_token_index"], _NO_IMAGES),
}

_NAMES = replace(
    LLAMA_NAMES,
    norm="rms_plus_one",
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def _gemma2_fields(config: Any) -> Fields:
    return llama_fields(config, config.hidden_activation) | {
        "attention_scale": config.query_pre_attn_scalar**-0.5,
        "attention_cap": float(getattr(config, "attn_logit_softcapping", None) or 0),
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": float(config.final_logit_softcapping or 0),
    }


def _gemma3_fields(config: Any) -> Fields:
    return _gemma2_fields(config) | {"qk_norm": True}


FAMILIES = {
    "gemma2": Family("Gemma2", _GEMMA2_KEYS, _gemma2_fields, _NAMES),
    "gemma3_text": Family("Gemma3", _GEMMA3_TEXT_KEYS, _gemma3_fields, _NAMES),
    "gemma3": Wrapper(_GEMMA3_KEYS),
}
