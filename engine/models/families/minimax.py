"""MiniMax-M2, which normalises queries and keys across their heads, and routes by sigmoids."""

from dataclasses import replace
from functools import partial
from typing import Any

from continuo.configs.layers import (
    Routing,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import (
    EXPERTS,
    LLAMA_LIKE,
    TRAINING_ONLY,
    honoured,
)
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields
from continuo.engine.models.families.names import ExpertNames

_KEYS = LLAMA_LIKE | EXPERTS | honoured("num_experts", "rotary_dim") | {"router_jitter_noise": TRAINING_ONLY}
_NAMES = replace(LLAMA_NAMES, experts=ExpertNames(choice_bias="e_score_correction_bias"))


def _fields(config: Any) -> Fields:
    routing = Routing(config.num_experts_per_tok, is_sigmoid=True)
    experts = specs.moe(config.num_local_experts, specs.mlp(config), routing, has_choice_bias=True)
    rope = config.rope(config.head_dim, specs.FULL)
    if "partial_rotary_factor" not in config.rope_parameters:  # older versions of transformers do not derive it
        rope = config.rope(getattr(config, "rotary_dim", None) or config.head_dim, specs.FULL)
    return llama_fields(config, partial(specs.attention, config, qk_norm="all_heads", rope=rope), lambda _: experts)


FAMILIES = {"minimax_m2": Family("MiniMaxM2", _KEYS, _fields, _NAMES, has_partial_rope=True)}
