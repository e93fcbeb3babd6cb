"""SmolLM3, which is Llama with no RoPE in some layers."""

from typing import Any

from continuo.configs.layers import (
    AttentionSpec,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import LLAMA_LIKE, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

_KEYS = {
    **LLAMA_LIKE,
    **honoured("attention_bias", "mlp_bias", "no_rope_layers", "no_rope_layer_interval"),
    **honoured("sliding_window", "use_sliding_window", "layer_types"),
}


def _fields(config: Any) -> Fields:
    def mixer(index: int) -> AttentionSpec:
        has_rope = config.no_rope_layers[index]  # in spite of the key's name
        return specs.attention(config, index) if has_rope else specs.attention(config, index, rope=None)

    return llama_fields(config, mixer)


FAMILIES = {"smollm3": Family("SmolLM3", _KEYS, _fields, LLAMA_NAMES)}
