"""Granite, which is Llama with four multipliers; its mixture of experts; and Granite 4, which adds Mamba-2."""

from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from continuo.configs.layers import (
    AttentionSpec,
    Mamba2Spec,
    MixerSpec,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import (
    EXPERTS,
    LLAMA_LIKE,
    SAME_VALUES,
    honoured,
)
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields
from continuo.engine.models.families.mistral import mixtral_experts
from continuo.engine.models.families.names import ExpertNames, MLPNames

_COMMON_KEYS = {
    **LLAMA_LIKE,
    **honoured("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    **honoured("attention_bias"),
}
_HYBRID_KEYS = {
    **_COMMON_KEYS,
    **EXPERTS,
    **honoured("layer_types", "layers_block_type", "position_embedding_type", "shared_intermediate_size"),
    **honoured("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
    **honoured("mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),
    "mamba_chunk_size": SAME_VALUES,
}

_SHARED_MLP = MLPNames(("shared_mlp.input_linear",), "shared_mlp.output_linear")
_HYBRID_NAMES = replace(LLAMA_NAMES, state_mixer="mamba", mlp=_SHARED_MLP, experts=ExpertNames(shared=_SHARED_MLP))


def _multipliers(config: Any) -> Fields:
    return {
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    }


def _attention(config: Any, index: int, **changes: Any) -> AttentionSpec:
    return specs.attention(config, index, scale=config.attention_multiplier, **changes)


def _granite_fields(config: Any) -> Fields:
    return llama_fields(config, partial(_attention, config)) | _multipliers(config)


def _moe_fields(config: Any) -> Fields:
    return llama_fields(config, partial(_attention, config), lambda _: mixtral_experts(config)) | _multipliers(config)


def _hybrid_mixer(config: Any, index: int) -> MixerSpec:
    if specs.layer_type(config, index) != specs.LINEAR:
        has_rope = config.position_embedding_type == "rope"
        return _attention(config, index) if has_rope else _attention(config, index, rope=None)
    specs.check_step_limit(config)
    return Mamba2Spec(
        num_heads=config.mamba_n_heads,
        num_kv_heads=config.mamba_n_groups,
        key_dim=config.mamba_d_state,
        value_dim=config.mamba_d_head,
        conv_size=config.mamba_d_conv,
        activation=specs.function(config.hidden_act),
        has_bias=bool(config.mamba_proj_bias),
        has_conv_bias=bool(config.mamba_conv_bias),
    )


def _hybrid_fields(config: Any) -> Fields:
    shared = specs.mlp(config, config.shared_intermediate_size)
    ffn = msgspec.structs.replace(mixtral_experts(config), shared_expert=shared) if config.num_local_experts else shared
    return llama_fields(config, partial(_hybrid_mixer, config), lambda _: ffn) | _multipliers(config)


FAMILIES = {
    "granite": Family("Granite", _COMMON_KEYS | honoured("mlp_bias"), _granite_fields, LLAMA_NAMES),
    "granitemoe": Family("GraniteMoe", _COMMON_KEYS | EXPERTS, _moe_fields, LLAMA_NAMES),
    "granitemoehybrid": Family("GraniteMoeHybrid", _HYBRID_KEYS, _hybrid_fields, _HYBRID_NAMES),
}
