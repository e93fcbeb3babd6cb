"""Qwen2, which adds QKV biases to Llama; Qwen3, which normalises queries and keys; and Qwen3's mixture of experts."""

from typing import Any

from continuo.configs.model import Experts
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EXPERTS, LLAMA_LIKE, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

_QWEN2_KEYS = LLAMA_LIKE | honoured("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_QWEN3_KEYS = _QWEN2_KEYS | honoured("attention_bias")
_QWEN3_MOE_KEYS = {
    **LLAMA_LIKE,
    **EXPERTS,
    **honoured("attention_bias", "sliding_window", "use_sliding_window"),
    **honoured("num_experts", "moe_intermediate_size", "norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
}


def _qwen2_fields(config: Any) -> Fields:
    return llama_fields(config) | {"qkv_bias": True, "attention_out_bias": False}


def _qwen3_fields(config: Any) -> Fields:
    return llama_fields(config) | {"qk_norm": True}


def _qwen3_moe_fields(config: Any) -> Fields:
    def is_dense(layer: int) -> bool:
        return layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step != 0

    experts = Experts(
        count=config.num_experts,
        per_token=config.num_experts_per_tok,
        intermediate_size=config.moe_intermediate_size,
        renormalizes=bool(config.norm_topk_prob),
        dense_layers=tuple(filter(is_dense, range(config.num_hidden_layers))),
    )
    return _qwen3_fields(config) | {"experts": experts}


FAMILIES = {
    "qwen2": Family("Qwen2", _QWEN2_KEYS, _qwen2_fields, LLAMA_NAMES),
    "qwen3": Family("Qwen3", _QWEN3_KEYS, _qwen3_fields, LLAMA_NAMES),
    "qwen3_moe": Family("Qwen3Moe", _QWEN3_MOE_KEYS, _qwen3_moe_fields, LLAMA_NAMES),
}
