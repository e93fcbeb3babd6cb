"""Qwen2, which adds QKV biases to Llama; Qwen3, which normalises queries and keys; and Qwen3's mixture of experts."""

from functools import partial
from typing import Any

from continuo.configs.layers import (
    FeedForwardSpec,
    Routing,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EXPERTS, LLAMA_LIKE, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

_QWEN2_KEYS = LLAMA_LIKE | honoured("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_QWEN3_KEYS = _QWEN2_KEYS | honoured("attention_bias")
QWEN_EXPERTS = EXPERTS | honoured("num_experts", "moe_intermediate_size")
SPARSE_LAYERS = honoured("decoder_sparse_step", "mlp_only_layers")
_QWEN3_MOE_KEYS = {
    **LLAMA_LIKE,
    **QWEN_EXPERTS,
    **SPARSE_LAYERS,
    **honoured("attention_bias", "sliding_window", "use_sliding_window", "norm_topk_prob"),
}


def qwen_ffn(config: Any, index: int) -> FeedForwardSpec:
    """Returns a layer's MLP or experts, for any Qwen model from Qwen3 on."""
    is_sparse = (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    is_listed_as_dense = index in (getattr(config, "mlp_only_layers", None) or ())
    if not getattr(config, "num_experts", 0) or not is_sparse or is_listed_as_dense:
        return specs.mlp(config)
    routing = Routing(config.num_experts_per_tok, renormalizes=bool(getattr(config, "norm_topk_prob", True)))
    shared_size = getattr(config, "shared_expert_intermediate_size", None)
    shared = specs.mlp(config, shared_size) if shared_size else None
    return specs.moe(config.num_experts, specs.mlp(config, config.moe_intermediate_size), routing, shared_expert=shared)


def _qwen2_fields(config: Any) -> Fields:
    return llama_fields(config, partial(specs.attention, config, qkv_bias=True, out_bias=False))


def qwen3_fields(config: Any) -> Fields:
    return llama_fields(config, partial(specs.attention, config, qk_norm="head"), partial(qwen_ffn, config))


FAMILIES = {
    "qwen2": Family("Qwen2", _QWEN2_KEYS, _qwen2_fields, LLAMA_NAMES),
    "qwen3": Family("Qwen3", _QWEN3_KEYS, qwen3_fields, LLAMA_NAMES),
    "qwen3_moe": Family("Qwen3Moe", _QWEN3_MOE_KEYS, qwen3_fields, LLAMA_NAMES),
}
