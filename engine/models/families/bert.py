"""The encoders BERT, RoBERTa, XLM-RoBERTa and MPNet. All but BERT count positions from after the pad token's id."""

from dataclasses import replace
from functools import partial
from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.configs.pooling import Pooling, Projection
from continuo.engine.models.families import specs
from continuo.engine.models.families.base import Family, Fields, NoFastPathError
from continuo.engine.models.families.keys import (
    EVERY_MODEL,
    NO_ENCODER,
    SIZES,
    TRAINING_ONLY,
    honoured,
)
from continuo.engine.models.families.names import MLPNames, WeightNames

_COMMON_KEYS = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("intermediate_size", "hidden_act", "layer_norm_eps"),
    **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"], TRAINING_ONLY),
    "embedding_size": no_effect("transformers only skips a check for it"),
    "is_causal": refused(unless=(False,)),
}
_BERT_KEYS = {
    **_COMMON_KEYS,
    **honoured("type_vocab_size"),
    "add_cross_attention": NO_ENCODER,
    "is_decoder": refused(unless=(False,)),
    "position_embedding_type": refused("positions must be absolute", unless=("absolute",)),
}
_MPNET_KEYS = _COMMON_KEYS | honoured("relative_attention_num_buckets")
NUM_POSITION_BUCKETS = 32  # MPNet uses so many, however many its config says are stored
_MPNET_PAD_ID = 1  # whatever its config says

_NAMES = WeightNames(
    roots=("", "bert.", "roberta.", "mpnet."),
    layers=("encoder.layer",),
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    segments="embeddings.token_type_embeddings",
    outer_norm="embeddings.LayerNorm",
    mixer_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    ffn_norm="output.LayerNorm",
    mlp=MLPNames(("intermediate.dense",), "output.dense"),
    norm="layer",
    is_post_norm=True,
)
_MPNET_NAMES = replace(
    _NAMES,
    mixer_norm="attention.LayerNorm",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_out="attention.attn.o",
)


def _fields(config: Any, position_offset: int = 0) -> Fields:
    return {
        "layers": specs.biased_layers(config, config.intermediate_size, config.hidden_act),
        "norm_eps": config.layer_norm_eps,
        "num_segments": getattr(config, "type_vocab_size", 0),
        "position_offset": position_offset,
        "max_positions": config.max_position_embeddings - position_offset,
    }


def _roberta_fields(config: Any) -> Fields:
    return _fields(config, config.pad_token_id + 1)


def _mpnet_fields(config: Any) -> Fields:
    if config.relative_attention_num_buckets < NUM_POSITION_BUCKETS:
        raise NoFastPathError(f"relative_attention_num_buckets must be at least {NUM_POSITION_BUCKETS}")
    return _fields(config, _MPNET_PAD_ID + 1) | {"num_position_buckets": config.relative_attention_num_buckets}


def _classifier(dense: str, output: str, config: Any) -> Pooling:
    projections = (Projection(dense, config.hidden_size, then="tanh"), Projection(output, config.num_labels))
    return Pooling(methods=("cls",), projections=projections)


_BERT_HEAD = partial(_classifier, "pooler.dense", "classifier")
_ROBERTA_HEAD = partial(_classifier, "classifier.dense", "classifier.out_proj")

FAMILIES = {
    "bert": Family("Bert", _BERT_KEYS, _fields, _NAMES, classifier=_BERT_HEAD),
    "roberta": Family("Roberta", _BERT_KEYS, _roberta_fields, _NAMES, classifier=_ROBERTA_HEAD),
    "xlm-roberta": Family("XLMRoberta", _BERT_KEYS, _roberta_fields, _NAMES, classifier=_ROBERTA_HEAD),
    "mpnet": Family("MPNet", _MPNET_KEYS, _mpnet_fields, _MPNET_NAMES, classifier=_ROBERTA_HEAD),
}
