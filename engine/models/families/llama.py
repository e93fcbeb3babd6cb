"""Llama. Most other decoders are described by how they differ from it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from continuo.configs.layers import (
    FeedForwardSpec,
    MixerSpec,
)
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import LLAMA_LIKE, SAME_VALUES, honoured
from continuo.engine.models.families.names import WeightNames, gated_mlp_names

_KEYS = LLAMA_LIKE | honoured("attention_bias", "mlp_bias") | {"pretraining_tp": SAME_VALUES}

LLAMA_NAMES = WeightNames(
    roots=("model.", "", "model.text_model.", "model.language_model.", "language_model.model.", "language_model."),
    layers=("layers",),
    embedding="embed_tokens",
    outer_norm="norm",
    mixer_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    ffn_norm="post_attention_layernorm",
    mlp=gated_mlp_names("mlp"),
)


def llama_fields(
    config: Any,
    mixer: Callable[[int], MixerSpec] | None = None,
    ffn: Callable[[int], FeedForwardSpec] | None = None,
) -> Fields:
    """Returns Llama's fields. `mixer` and `ffn` give another spec for the layer of each index."""
    layers = specs.layers(config, mixer or partial(specs.attention, config), ffn or (lambda _: specs.mlp(config)))
    return {"layers": layers, "norm_eps": config.rms_norm_eps}


FAMILIES = {"llama": Family("Llama", _KEYS, llama_fields, LLAMA_NAMES)}
