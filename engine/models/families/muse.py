"""Muse Glimmer's text model: Gemma's layers, with gated attention and no RoPE in some."""

from dataclasses import replace
from typing import Any

from continuo.configs.layers import (
    AttentionSpec,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields, Wrapper
from continuo.engine.models.families.gemma import GEMMA_KEYS, GEMMA_NAMES
from continuo.engine.models.families.keys import (
    NO_IMAGES,
    WRAPPER,
    honoured,
)
from continuo.engine.models.families.llama import llama_fields

_TEXT_KEYS = GEMMA_KEYS | honoured("qk_scale_factor", "output_multiplier", "post_norm_eps", "layer_rope_theta")
_KEYS = {
    **WRAPPER,
    **dict.fromkeys(["vision_config", "image_token_id", "video_token_id", "out_hidden_size"], NO_IMAGES),
    **dict.fromkeys(["projector_hidden_size", "projector_hidden_act"], NO_IMAGES),
}
_NAMES = replace(GEMMA_NAMES, embedding_norm="", has_plain_outer_norm=True)


def _fields(config: Any) -> Fields:
    def mixer(index: int) -> AttentionSpec:
        scale = config.qk_scale_factor * config.head_dim**-0.5
        # transformers reads only whether a layer has a theta, and not its value.
        rope = {} if config.layer_rope_theta[index] else {"rope": None}
        return specs.attention(config, index, scale, 0.0, qk_norm="unweighted", output_gate="separate", **rope)

    mlp = specs.mlp(config, activation=config.hidden_activation)
    return llama_fields(config, mixer, lambda _: mlp) | {
        "output_norm_eps": config.post_norm_eps,
        "logit_scale": float(config.output_multiplier),
        "logit_cap": float(config.final_logit_softcapping),
    }


FAMILIES = {
    "muse_glimmer_text": Family("MuseGlimmer", _TEXT_KEYS, _fields, _NAMES),
    "muse_glimmer": Wrapper(_KEYS, has_plain_head=False),
}
