"""Granite, which is Llama with four multipliers, and its mixture of experts."""

from typing import Any

from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EXPERTS, LLAMA_LIKE, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields
from continuo.engine.models.families.mistral import mixtral_fields

_MULTIPLIERS = honoured("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_GRANITE_KEYS = LLAMA_LIKE | _MULTIPLIERS | honoured("attention_bias", "mlp_bias")
_GRANITE_MOE_KEYS = LLAMA_LIKE | _MULTIPLIERS | EXPERTS | honoured("attention_bias")


def _granite_fields(config: Any) -> Fields:
    return llama_fields(config) | {
        "attention_scale": float(config.attention_multiplier),
        "embedding_scale": float(config.embedding_multiplier),
        "residual_scale": float(config.residual_multiplier),
        "logit_scale": 1 / config.logits_scaling,
    }


def _granite_moe_fields(config: Any) -> Fields:
    return mixtral_fields(config) | _granite_fields(config)


FAMILIES = {
    "granite": Family("Granite", _GRANITE_KEYS, _granite_fields, LLAMA_NAMES),
    "granitemoe": Family("GraniteMoe", _GRANITE_MOE_KEYS, _granite_moe_fields, LLAMA_NAMES),
}
