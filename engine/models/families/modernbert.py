"""ModernBERT, an encoder with RoPE, sliding windows in both directions, and norms before each half of a block."""

from functools import partial
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import no_effect, refused
from continuo.configs.pooling import Pooling, Projection
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EVERY_MODEL, SAME_VALUES, SIZES, TRAINING_ONLY, honoured
from continuo.engine.models.families.names import MLPNames, WeightNames

_MASKED_LM = no_effect("only the head for masked tokens reads it")
_KEYS = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("rope_parameters", "rope_scaling", "global_rope_theta", "local_rope_theta"),
    **honoured("layer_types", "global_attn_every_n_layers", "local_attention", "sliding_window"),
    **honoured("intermediate_size", "hidden_activation", "norm_eps", "norm_bias", "attention_bias", "mlp_bias"),
    **honoured("classifier_pooling", "classifier_bias", "classifier_activation"),
    **dict.fromkeys(["attention_dropout", "embedding_dropout", "mlp_dropout", "classifier_dropout"], TRAINING_ONLY),
    **dict.fromkeys(["decoder_bias", "sparse_prediction", "sparse_pred_ignore_index"], _MASKED_LM),
    **dict.fromkeys(["cls_token_id", "sep_token_id"], no_effect("the tokenizer adds that token")),
    "initializer_cutoff_factor": TRAINING_ONLY,
    "deterministic_flash_attn": SAME_VALUES,
    "head_dim": refused(),
    "is_causal": refused(unless=(False,)),
}

_NAMES = WeightNames(
    roots=("", "model."),
    layers=("layers",),
    embedding="embeddings.tok_embeddings",
    embedding_norm="embeddings.norm",
    outer_norm="final_norm",
    mixer_norm="attn_norm",
    qkv=("attn.Wqkv",),
    attention_out="attn.Wo",
    ffn_norm="mlp_norm",
    mlp=MLPNames(("mlp.Wi",), "mlp.Wo"),
    norm="layer",
    has_first_norm=False,
)
_HEAD_FUNCTIONS = ("gelu", "silu", "relu", "tanh")


def _fields(config: Any) -> Fields:
    mlp = specs.mlp(config, activation=config.hidden_activation)
    layers = specs.layers(config, partial(specs.attention, config), lambda _: mlp)
    return {"layers": layers, "norm_eps": config.norm_eps, "has_norm_bias": bool(config.norm_bias)}


def _classifier(config: Any) -> Pooling:
    if config.classifier_activation not in _HEAD_FUNCTIONS:
        raise BadInputError(f"the classifier_activation {config.classifier_activation!r} is not supported")
    width = config.hidden_size
    projections = (
        Projection("head.dense", width, bool(config.classifier_bias), then=config.classifier_activation),
        Projection("head.norm", width, bool(config.norm_bias), kind="layer_norm", eps=config.norm_eps),
        Projection("classifier", config.num_labels),
    )
    return Pooling(methods=(config.classifier_pooling,), projections=projections)


FAMILIES = {"modernbert": Family("ModernBert", _KEYS, _fields, _NAMES, classifier=_classifier)}
