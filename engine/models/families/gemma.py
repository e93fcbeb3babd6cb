"""Gemma 2 and 3, which have four norms in a layer, scaled embeddings and capped logits, and EmbeddingGemma."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from continuo.configs.fates import no_effect, refused
from continuo.configs.layers import AttentionSpec
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields, Wrapper
from continuo.engine.models.families.keys import (
    ROTARY_DECODER,
    WRAPPER,
    honoured,
)
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

GEMMA_KEYS = {
    **ROTARY_DECODER,
    **honoured("hidden_activation", "attention_bias", "sliding_window", "layer_types", "final_logit_softcapping"),
}
_GEMMA2_KEYS = {
    **GEMMA_KEYS,
    **honoured("query_pre_attn_scalar", "attn_logit_softcapping"),
    "use_bidirectional_attention": refused(unless=(False,)),
}
_GEMMA3_TEXT_KEYS = {
    **GEMMA_KEYS,
    **honoured("query_pre_attn_scalar", "use_bidirectional_attention"),
    **honoured("sliding_window_pattern", "_sliding_window_pattern", "rope_local_base_freq"),
    "attn_logit_softcapping": no_effect("transformers' Gemma 3 never applies it"),
}
_GEMMA3_KEYS = {
    **WRAPPER,
    **honoured("vision_config", "mm_tokens_per_image", "image_token_index", "image_token_id"),
    **honoured("boi_token_index", "eoi_token_index"),
}

GEMMA_NAMES = replace(
    LLAMA_NAMES,
    norm="rms_plus_one",
    ffn_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)


def gemma_scales(config: Any) -> Fields:
    return {"embedding_scale": config.hidden_size**0.5, "logit_cap": float(config.final_logit_softcapping or 0)}


def _fields(config: Any, **attention: Any) -> Fields:
    cap = float(getattr(config, "attn_logit_softcapping", None) or 0)

    def mixer(index: int) -> AttentionSpec:
        spec = specs.attention(config, index, config.query_pre_attn_scalar**-0.5, cap, **attention)
        if not (spec.kind.window and getattr(config, "use_bidirectional_attention", False)):
            return spec
        # The file's window spans both sides. Versions of transformers halve it in different ways, to the same effect.
        window = config.as_saved("sliding_window") // 2 + 1
        return msgspec.structs.replace(spec, kind=spec.kind._replace(window=window))

    mlp = specs.mlp(config, activation=config.hidden_activation)
    return llama_fields(config, mixer, lambda _: mlp) | gemma_scales(config)


FAMILIES = {
    "gemma2": Family("Gemma2", _GEMMA2_KEYS, _fields, GEMMA_NAMES),
    "gemma3_text": Family(
        "Gemma3", _GEMMA3_TEXT_KEYS, partial(_fields, qk_norm="head", sees_whole_images=True), GEMMA_NAMES
    ),
    "gemma3": Wrapper(_GEMMA3_KEYS),
}
