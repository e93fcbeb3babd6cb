"""GPT-2, which has learned positions, layer norms, biases and an MLP with no gate."""

from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.engine.models.families.base import ALL_BIASES, Family, Fields, WeightNames, activation
from continuo.engine.models.families.keys import EVERY_MODEL, NO_ENCODER, SAME_VALUES, SIZES, TRAINING_ONLY, honoured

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
    layers="h",
    embedding="wte",
    positions="wpe",
    outer_norm="ln_f",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    norm="layer",
    is_transposed=True,
)


def _fields(config: Any) -> Fields:
    return ALL_BIASES | {
        "intermediate_size": config.n_inner or 4 * config.hidden_size,
        "norm_eps": config.layer_norm_epsilon,
        "activation": activation(config.activation_function, is_gated=False),
        "attention_scale": None if config.scale_attn_weights else 1.0,
    }


FAMILIES = {"gpt2": Family("GPT2", _KEYS, _fields, _NAMES)}
