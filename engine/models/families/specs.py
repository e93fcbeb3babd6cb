"""Builds the specs of layers from a config, by the keys that most families share."""

import math
from collections.abc import Callable
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.layers import (
    Activation,
    Attention,
    AttentionSpec,
    FeedForwardSpec,
    Function,
    LayerSpec,
    MixerSpec,
    MLPSpec,
    MoESpec,
    Routing,
)
from continuo.engine.models.families.base import NoFastPathError

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
MAX_HEAD_DIM = 512
_FUNCTIONS: dict[str, Function] = {  # by transformers' name
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}


def function(name: str) -> Function:
    """Returns the activation function that transformers calls `name`."""
    if name not in _FUNCTIONS:
        raise NoFastPathError(f"the activation {name!r} is not supported")
    return _FUNCTIONS[name]


def layers(
    config: Any, mixer: Callable[[int], MixerSpec | None], ffn: Callable[[int], FeedForwardSpec | None]
) -> tuple[LayerSpec, ...]:
    """Returns the specs that two functions of a layer's index give."""
    return tuple(LayerSpec(mixer(index), ffn(index)) for index in range(config.num_hidden_layers))


def layer_type(config: Any, index: int) -> str:
    """Returns a layer's type. With no list of types, any sliding window applies to every layer."""
    types = getattr(config, "layer_types", None)
    if types:
        return str(types[index])
    return SLIDING if getattr(config, "sliding_window", None) else FULL


def attention(config: Any, index: int, scale: float | None = None, cap: float = 0.0, **changes: Any) -> AttentionSpec:
    """Returns a layer's attention as Llama's relatives have it, with `changes` to the spec's fields."""
    kind = layer_type(config, index)
    if kind not in (FULL, SLIDING):
        raise NoFastPathError(f"layers of type {kind!r} are not supported")
    heads = config.num_attention_heads
    has_bias = bool(getattr(config, "attention_bias", False))
    fields: dict[str, Any] = {"num_heads": heads, "qkv_bias": has_bias, "out_bias": has_bias, **changes}
    if "num_kv_heads" not in fields:
        fields["num_kv_heads"] = getattr(config, "num_key_value_heads", None) or heads
    if "head_dim" not in fields:
        fields["head_dim"] = getattr(config, "head_dim", None) or config.hidden_size // heads
    head_dim = fields["head_dim"]
    if heads % fields["num_kv_heads"]:
        raise BadInputError("num_attention_heads must be a multiple of num_key_value_heads")
    if head_dim % 2 or head_dim > MAX_HEAD_DIM:
        raise NoFastPathError(f"a head's size must be even and at most {MAX_HEAD_DIM}, not {head_dim}")
    if "rope" not in fields:
        fields["rope"] = config.rope(head_dim, kind)
    window = (getattr(config, "sliding_window", None) or 0) if kind == SLIDING else 0
    if not config.is_causal and window:
        window += 1  # in both directions, the config's window is the greatest distance that is seen
    return AttentionSpec(kind=Attention(float(scale or head_dim**-0.5), window, cap, config.is_causal), **fields)


def mlp(config: Any, size: int | None = None, activation: str | None = None, is_gated: bool = True) -> MLPSpec:
    """Returns an MLP. `activation` is for a family that has no `hidden_act`."""
    has_bias = bool(getattr(config, "mlp_bias", False))
    size = config.intermediate_size if size is None else size
    return MLPSpec(size, Activation(function(activation or config.hidden_act), is_gated), has_bias)


def biased_layers(config: Any, size: int, activation: str, scale: float | None = None) -> tuple[LayerSpec, ...]:
    """Returns the layers of the first transformers: biases everywhere, no RoPE, and an MLP of `size` with no gate."""
    ffn = MLPSpec(size, Activation(function(activation), is_gated=False), has_bias=True)
    mixer = attention(config, 0, scale, rope=None, qkv_bias=True, out_bias=True)
    return layers(config, lambda _: mixer, lambda _: ffn)


def moe(num_experts: int, expert: MLPSpec, routing: Routing, **options: Any) -> MoESpec:
    """Returns a mixture of experts, once it has checked the routing against their number."""
    group_size, remainder = divmod(num_experts, routing.num_groups)
    if remainder or not 0 < routing.top_groups <= routing.num_groups or group_size < min(routing.num_groups, 2):
        raise BadInputError("n_group must divide the experts into groups of two or more, and topk_group not exceed it")
    if not 0 < routing.top_k <= routing.top_groups * group_size:
        raise BadInputError("num_experts_per_tok must be from 1 to the number of experts")
    return MoESpec(num_experts=num_experts, expert=expert, routing=routing, **options)


def grouped_routing(config: Any) -> Routing:
    """Returns DeepSeek-V3's routing, which later families took over."""
    return Routing(
        top_k=config.num_experts_per_tok,
        renormalizes=bool(config.norm_topk_prob),
        is_sigmoid=True,
        num_groups=config.n_group,
        top_groups=config.topk_group,
        scale=float(config.routed_scaling_factor),
    )


def check_step_limit(config: Any) -> None:
    """Refuses a limit on Mamba-2's steps. transformers applies it to prompts and not to outputs."""
    if tuple(config.time_step_limit or (0, math.inf)) != (0, math.inf):
        raise NoFastPathError("time_step_limit is not supported")
