"""Mistral, which is Llama with a sliding window; Mixtral, which adds experts; and Ministral 3."""

from typing import Any

from continuo.configs.layers import (
    MoESpec,
    Routing,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields, Wrapper
from continuo.engine.models.families.keys import EXPERTS, LLAMA_LIKE, TRAINING_ONLY, WRAPPER, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

# With layer_types, transformers takes the model for Ministral.
_MISTRAL_KEYS = LLAMA_LIKE | honoured("sliding_window", "layer_types")
_MINISTRAL3_KEYS = LLAMA_LIKE | honoured("sliding_window")
_MIXTRAL_KEYS = {
    **LLAMA_LIKE,
    **EXPERTS,
    **honoured("num_experts", "sliding_window"),
    "router_jitter_noise": TRAINING_ONLY,
}
_MISTRAL3_KEYS = {
    **WRAPPER,
    **honoured("vision_config", "image_token_index", "image_token_id", "spatial_merge_size"),
    **honoured("projector_hidden_act", "multimodal_projector_bias", "vision_feature_layer"),
}


def mixtral_experts(config: Any) -> MoESpec:
    return specs.moe(config.num_local_experts, specs.mlp(config), Routing(config.num_experts_per_tok))


def _mixtral_fields(config: Any) -> Fields:
    return llama_fields(config, ffn=lambda _: mixtral_experts(config))


FAMILIES = {
    "mistral": Family("Mistral", _MISTRAL_KEYS, llama_fields, LLAMA_NAMES),
    "mixtral": Family("Mixtral", _MIXTRAL_KEYS, _mixtral_fields, LLAMA_NAMES),
    "ministral3": Family(
        "Ministral3", _MINISTRAL3_KEYS, llama_fields, LLAMA_NAMES, rope_keys=honoured("llama_4_scaling_beta")
    ),
    "mistral3": Wrapper(_MISTRAL3_KEYS),
}
