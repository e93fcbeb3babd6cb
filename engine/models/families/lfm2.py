"""LFM2 and 2.5, which have a short convolution in most layers, and their mixture of experts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from continuo.configs.layers import (
    FeedForwardSpec,
    MixerSpec,
    MLPSpec,
    Routing,
    ShortConvSpec,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import (
    EXPERTS,
    ROTARY_DECODER,
    honoured,
)
from continuo.engine.models.families.llama import LLAMA_NAMES
from continuo.engine.models.families.names import ExpertNames, MLPNames

_COMMON_KEYS = {
    **ROTARY_DECODER,
    **honoured("norm_eps", "layer_types", "conv_bias", "conv_L_cache", "tie_embedding"),
}
_DENSE_KEYS = {
    **_COMMON_KEYS,
    **honoured("block_ff_dim", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    **honoured("full_attn_idxs"),
}
_MOE_KEYS = {
    **_COMMON_KEYS,
    **EXPERTS,
    **honoured("num_experts", "num_dense_layers", "moe_intermediate_size"),
    **honoured("use_expert_bias", "routed_scaling_factor", "norm_topk_prob"),
}

_NAMES = replace(
    LLAMA_NAMES,
    outer_norm="embedding_norm",
    mixer_norm="operator_norm",
    qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    state_mixer="conv",
    ffn_norm="ffn_norm",
    mlp=MLPNames(("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2"),
    experts=ExpertNames(modules=("feed_forward",), choice_bias="expert_bias"),
)


def _mixer(config: Any, index: int) -> MixerSpec:
    if specs.layer_type(config, index) == "conv":
        return ShortConvSpec(conv_size=config.conv_L_cache, has_bias=bool(config.conv_bias))
    return specs.attention(config, index, qk_norm="head")


def _dense_ffn(config: Any, index: int) -> MLPSpec:
    size = config.intermediate_size
    if config.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if config.block_ffn_dim_multiplier is not None:
            size = int(config.block_ffn_dim_multiplier * size)
            size += -size % config.block_multiple_of
    return MLPSpec(size)


def _moe_ffn(config: Any, index: int) -> FeedForwardSpec:
    if index < config.num_dense_layers:
        return MLPSpec(config.intermediate_size)
    scale = float(config.routed_scaling_factor)
    routing = Routing(config.num_experts_per_tok, bool(config.norm_topk_prob), is_sigmoid=True, scale=scale, eps=1e-6)
    expert = MLPSpec(config.moe_intermediate_size)
    return specs.moe(config.num_experts, expert, routing, has_choice_bias=bool(config.use_expert_bias))


def _fields(ffn: Callable[[Any, int], FeedForwardSpec], config: Any) -> Fields:
    return {"layers": specs.layers(config, partial(_mixer, config), partial(ffn, config)), "norm_eps": config.norm_eps}


FAMILIES = {
    "lfm2": Family("Lfm2", _DENSE_KEYS, partial(_fields, _dense_ffn), _NAMES),
    "lfm2_moe": Family("Lfm2Moe", _MOE_KEYS, partial(_fields, _moe_ffn), _NAMES),
}
