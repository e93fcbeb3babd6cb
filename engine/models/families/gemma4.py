"""Gemma 4. Its heads differ by layer, and it may share keys between layers, route experts and embed for each layer."""

from dataclasses import replace
from functools import partial
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.layers import (
    AttentionSpec,
    FeedForwardSpec,
    Routing,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields, NoFastPathError, Wrapper
from continuo.engine.models.families.gemma import GEMMA_KEYS, GEMMA_NAMES, gemma_scales
from continuo.engine.models.families.keys import (
    NO_VIDEO_OR_AUDIO,
    WRAPPER,
    honoured,
)
from continuo.engine.models.families.llama import llama_fields
from continuo.engine.models.families.names import ExpertNames

_TEXT_KEYS = {
    **GEMMA_KEYS,
    **honoured("per_layer_config", "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
    **honoured("num_kv_shared_layers", "kv_sharing_modes", "use_double_wide_mlp"),
    **honoured("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
    **honoured("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    **honoured("use_bidirectional_attention"),
}
_KEYS = {
    **WRAPPER,
    **honoured("vision_config", "image_token_id", "boi_token_id", "eoi_token_id"),
    **dict.fromkeys(
        ["video_token_id", "audio_config", "audio_token_id", "boa_token_id", "eoa_token_index"], NO_VIDEO_OR_AUDIO
    ),
}
_LAYER_KEYS = ("head_dim", "num_key_value_heads")  # those that may differ by layer

_NAMES = replace(
    GEMMA_NAMES,
    norm="rms",
    layer_scale="layer_scalar",
    experts=ExpertNames(modules=("",), routers=("router.proj",), scales="router.per_expert_scale"),
)


def _cache_owner(config: Any, index: int) -> int | None:
    """Returns the layer whose keys and values this one reads: the last of its type that has its own."""
    num_owners = config.num_hidden_layers - config.num_kv_shared_layers
    if index < num_owners:
        return None
    owners = [other for other in range(num_owners) if config.layer_types[other] == config.layer_types[index]]
    if not owners:
        raise BadInputError("num_kv_shared_layers leaves a type of layer with no keys and values of its own")
    return owners[-1]


def _attention(config: Any, index: int) -> AttentionSpec:
    head_dim, num_kv_heads = config.of_layer(index, _LAYER_KEYS)
    is_sliding = config.layer_types[index] == specs.SLIDING
    return specs.attention(
        config,
        index,
        scale=1.0,
        head_dim=head_dim,
        num_kv_heads=num_kv_heads,
        qk_norm="head",
        value_norm=True,
        keys_are_values=bool(config.attention_k_eq_v) and not is_sliding,
        shares_cache_with=_cache_owner(config, index),
        sees_whole_images=is_sliding and config.use_bidirectional_attention == "vision",
    )


def _ffn(config: Any, index: int) -> FeedForwardSpec:
    is_wide = config.use_double_wide_mlp and _cache_owner(config, index) is not None
    dense = specs.mlp(config, config.intermediate_size * (2 if is_wide else 1), config.hidden_activation)
    if not getattr(config, "enable_moe_block", False):
        return dense
    expert = specs.mlp(config, config.moe_intermediate_size, config.hidden_activation)
    return specs.moe(config.num_experts, expert, Routing(config.top_k_experts), shared_expert=dense, has_own_norms=True)


def _fields(config: Any) -> Fields:
    if config.use_bidirectional_attention == "all":
        raise NoFastPathError("use_bidirectional_attention is not supported, but for images")
    size = getattr(config, "hidden_size_per_layer_input", None) or 0
    if size and config.vocab_size_per_layer_input != config.vocab_size:
        raise NoFastPathError("a vocab_size_per_layer_input that is not the vocab_size is not supported")
    fields = llama_fields(config, partial(_attention, config), partial(_ffn, config))
    return fields | gemma_scales(config) | {"per_layer_input_size": size}


FAMILIES = {
    "gemma4_text": Family("Gemma4", _TEXT_KEYS, _fields, _NAMES),
    "gemma4": Wrapper(_KEYS, has_plain_head=False),
}
