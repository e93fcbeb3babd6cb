"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from typing import Any

from continuo.configs.model import Experts
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EXPERTS, LLAMA_LIKE, TRAINING_ONLY, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields

# With layer_types, transformers takes the model for Ministral.
_MISTRAL_KEYS = LLAMA_LIKE | honoured("sliding_window", "layer_types")
_MIXTRAL_KEYS = {
    **LLAMA_LIKE,
    **EXPERTS,
    **honoured("num_experts", "sliding_window"),
    "router_jitter_noise": TRAINING_ONLY,
}


def mixtral_fields(config: Any) -> Fields:
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return llama_fields(config) | {"experts": experts}


FAMILIES = {
    "mistral": Family("Mistral", _MISTRAL_KEYS, llama_fields, LLAMA_NAMES),
    "mixtral": Family("Mixtral", _MIXTRAL_KEYS, mixtral_fields, LLAMA_NAMES),
}
