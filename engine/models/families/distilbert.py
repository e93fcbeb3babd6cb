"""DistilBERT, which is BERT with other names and no token types."""

from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.configs.pooling import Pooling, Projection
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields
from continuo.engine.models.families.keys import EVERY_MODEL, SIZES, TRAINING_ONLY, honoured
from continuo.engine.models.families.names import MLPNames, WeightNames

_KEYS = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("dim", "n_layers", "n_heads", "hidden_dim", "activation"),
    **dict.fromkeys(["dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"], TRAINING_ONLY),
    "sinusoidal_pos_embds": no_effect("the checkpoint holds the table either way"),
    "is_causal": refused(unless=(False,)),
}
_NAMES = WeightNames(
    roots=("", "distilbert."),
    layers=("transformer.layer",),
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    outer_norm="embeddings.LayerNorm",
    mixer_norm="sa_layer_norm",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    attention_out="attention.out_lin",
    ffn_norm="output_layer_norm",
    mlp=MLPNames(("ffn.lin1",), "ffn.lin2"),
    norm="layer",
    is_post_norm=True,
)
_NORM_EPS = 1e-12


def _fields(config: Any) -> Fields:
    return {"layers": specs.biased_layers(config, config.hidden_dim, config.activation), "norm_eps": _NORM_EPS}


def _classifier(config: Any) -> Pooling:
    projections = (Projection("pre_classifier", config.dim, then="relu"), Projection("classifier", config.num_labels))
    return Pooling(methods=("cls",), projections=projections)


FAMILIES = {"distilbert": Family("DistilBert", _KEYS, _fields, _NAMES, classifier=_classifier)}
