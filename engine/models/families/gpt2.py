"""GPT-2, which has learned positions, layer norms, biases and an MLP with no gate."""

from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EVERY_MODEL, NO_ENCODER, SAME_VALUES, SIZES, TRAINING_ONLY, honoured
from continuo.engine.models.families.names import MLPNames, WeightNames

_OTHER_HEAD = no_effect("only the multiple-choice head reads it")
_KEYS = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("n_positions", "n_embd", "n_layer", "n_head", "n_inner", "is_causal"),
    **honoured("activation_function", "layer_norm_epsilon", "scale_attn_weights"),
    **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop", "classifier_dropout", "hidden_dropout"], TRAINING_ONLY),
    **dict.fromkeys(["summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"], _OTHER_HEAD),
    **dict.fromkeys(["summary_first_dropout", "summary_last_dropout"], _OTHER_HEAD),
    "reorder_and_upcast_attn": SAME_VALUES,
    "add_cross_attention": NO_ENCODER,
    "scale_attn_by_inverse_layer_idx": refused(unless=(False,)),
}

_NAMES = WeightNames(
    roots=("transformer.", ""),
    layers=("h",),
    embedding="wte",
    positions="wpe",
    outer_norm="ln_f",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    ffn_norm="ln_2",
    mlp=MLPNames(("mlp.c_fc",), "mlp.c_proj"),
    norm="layer",
    is_transposed=True,
)


def _fields(config: Any) -> Fields:
    scale = None if config.scale_attn_weights else 1.0
    layers = specs.biased_layers(config, config.n_inner or 4 * config.hidden_size, config.activation_function, scale)
    return {"layers": layers, "norm_eps": config.layer_norm_epsilon}


FAMILIES = {"gpt2": Family("GPT2", _KEYS, _fields, _NAMES)}
