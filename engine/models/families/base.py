"""The types and helpers that a family's file is written with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from continuo.configs.errors import BadInputError
from continuo.configs.fates import Fates
from continuo.configs.model import Activation

Fields = dict[str, Any]  # keyword arguments of `ModelConfig`

ALL_BIASES: Fields = {"qkv_bias": True, "attention_out_bias": True, "mlp_bias": True}
_ACTIVATIONS: dict[str, Literal["silu", "gelu", "gelu_tanh"]] = {  # by transformers' name
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class NoFastPathError(BadInputError):
    """The fast path cannot run this config. transformers may still be able to."""


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """The module names in a family's checkpoints. They also say which parts the model has."""

    roots: tuple[str, ...]  # every name but the head's begins with one of these
    layers: str
    embedding: str
    positions: str | None = None  # learned position embeddings
    segments: str | None = None  # token type embeddings, which only an encoder has
    outer_norm: str  # after the layers; in an encoder, before them
    classifier: tuple[str, str] | None = None  # an encoder's sequence classifier: its dense layer, then its output

    # These are relative to one layer.
    attention_norm: str
    qkv: tuple[str, ...]  # three matrices, or one that holds them all
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")  # read only with `ModelConfig.qk_norm`
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # the gate and up matrices, or a single matrix
    mlp_out: str
    output_norms: tuple[str, str] | None = None  # applied to the attention's result, and to the MLP's

    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    is_transposed: bool = False  # matrices are stored as [inputs, outputs]


@dataclass(frozen=True)
class Family:
    """A text model on the fast path."""

    class_prefix: str  # of the class names in config.json's `architectures`
    keys: Fates  # for every key that transformers has for this config
    fields: Callable[[Any], Fields]  # turns the honoured keys into the fields that are not common to all families
    weight_names: WeightNames
    has_partial_rope: bool = False  # transformers applies partial_rotary_factor to it

    @property
    def is_encoder(self) -> bool:
        return self.weight_names.segments is not None


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model whose `text_config` belongs to a `Family`."""

    keys: Fates
    takes_images: bool = False  # or else only its text model runs


def activation(name: str, is_gated: bool) -> Activation:
    """Returns the activation that transformers calls `name`."""
    if name not in _ACTIVATIONS:
        raise NoFastPathError(f"the activation {name!r} is not supported")
    return Activation(_ACTIVATIONS[name], is_gated)
