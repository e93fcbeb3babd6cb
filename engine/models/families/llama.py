"""Llama. Most other decoders are described by how they differ from it."""

from typing import Any

from continuo.engine.models.families.base import Family, Fields, WeightNames, activation
from continuo.engine.models.families.keys import LLAMA_LIKE, SAME_VALUES, honoured

_KEYS = LLAMA_LIKE | honoured("attention_bias", "mlp_bias") | {"pretraining_tp": SAME_VALUES}

LLAMA_NAMES = WeightNames(
    roots=("model.", "", "model.text_model.", "model.language_model.", "language_model.model."),
    layers="layers",
    embedding="embed_tokens",
    outer_norm="norm",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)


def llama_fields(config: Any, activation_name: str | None = None) -> Fields:
    """Returns Llama's fields. `activation_name` is for a family that has no `hidden_act`."""
    has_attention_bias = bool(getattr(config, "attention_bias", False))
    return {
        "qkv_bias": has_attention_bias,
        "attention_out_bias": has_attention_bias,
        "mlp_bias": bool(getattr(config, "mlp_bias", False)),
        "norm_eps": config.rms_norm_eps,
        "activation": activation(activation_name or config.hidden_act, is_gated=True),
    }


FAMILIES = {"llama": Family("Llama", _KEYS, llama_fields, LLAMA_NAMES)}
