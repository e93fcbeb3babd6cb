"""The encoders BERT, RoBERTa and XLM-RoBERTa. The last two count positions from after the pad token's id."""

from dataclasses import replace
from typing import Any

from continuo.configs.fates import no_effect, refused
from continuo.engine.models.families.base import ALL_BIASES, Family, Fields, WeightNames, activation
from continuo.engine.models.families.keys import EVERY_MODEL, NO_ENCODER, SIZES, TRAINING_ONLY, honoured

_KEYS = {
    **EVERY_MODEL,
    **SIZES,
    **honoured("intermediate_size", "hidden_act", "layer_norm_eps", "type_vocab_size"),
    **dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"], TRAINING_ONLY),
    "embedding_size": no_effect("transformers only skips a check for it"),
    "add_cross_attention": NO_ENCODER,
    "is_decoder": refused(unless=(False,)),
    "is_causal": refused(unless=(False,)),
    "position_embedding_type": refused("positions must be absolute", unless=("absolute",)),
}

_BERT_NAMES = WeightNames(
    roots=("", "bert.", "roberta."),
    layers="encoder.layer",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    segments="embeddings.token_type_embeddings",
    outer_norm="embeddings.LayerNorm",
    classifier=("pooler.dense", "classifier"),
    attention_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    mlp_norm="output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    norm="layer",
)
_ROBERTA_NAMES = replace(_BERT_NAMES, classifier=("classifier.dense", "classifier.out_proj"))


def _bert_fields(config: Any) -> Fields:
    return ALL_BIASES | {
        "norm_eps": config.layer_norm_eps,
        "activation": activation(config.hidden_act, is_gated=False),
        "is_causal": False,
        "num_segments": config.type_vocab_size,
    }


def _roberta_fields(config: Any) -> Fields:
    offset = config.pad_token_id + 1
    return _bert_fields(config) | {"position_offset": offset, "max_positions": config.max_position_embeddings - offset}


FAMILIES = {
    "bert": Family("Bert", _KEYS, _bert_fields, _BERT_NAMES),
    "roberta": Family("Roberta", _KEYS, _roberta_fields, _ROBERTA_NAMES),
    "xlm-roberta": Family("XLMRoberta", _KEYS, _roberta_fields, _ROBERTA_NAMES),
}
