"""gpt-oss, which has attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace
from functools import partial
from typing import Any

from continuo.configs.fates import no_effect
from continuo.configs.layers import (
    Activation,
    MLPSpec,
    Routing,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import (
    EXPERTS,
    ROTARY_DECODER,
    honoured,
)
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields
from continuo.engine.models.families.names import ExpertNames

_KEYS = {
    **ROTARY_DECODER,
    **EXPERTS,
    **honoured("num_experts", "swiglu_alpha", "swiglu_limit", "attention_bias", "sliding_window", "layer_types"),
    "hidden_act": no_effect("its experts always have their own activation"),
}
_NAMES = replace(LLAMA_NAMES, experts=ExpertNames(modules=("mlp",), routers=("router",), is_interleaved=True))
# Older versions of transformers have no keys for these.
_ALPHA = 1.702
_LIMIT = 7.0


def _fields(config: Any) -> Fields:
    alpha = float(getattr(config, "swiglu_alpha", _ALPHA))
    activation = Activation("clamped_swiglu", limit=float(getattr(config, "swiglu_limit", _LIMIT)), alpha=alpha)
    expert = MLPSpec(config.intermediate_size, activation, has_bias=True)
    experts = specs.moe(config.num_local_experts, expert, Routing(config.num_experts_per_tok), has_router_bias=True)
    return llama_fields(config, partial(specs.attention, config, has_sinks=True), lambda _: experts)


FAMILIES = {"gpt_oss": Family("GptOss", _KEYS, _fields, _NAMES)}
