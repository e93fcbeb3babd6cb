"""What each family's checkpoints call their weights, and so which parts its layers have."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    roots: tuple[str, ...]  # every name but the head's begins with one of these
    layers: str
    embedding: str = ""
    positions: str | None = None
    segments: str | None = None
    outer_norm: str  # after the layers; in an encoder, before them
    attention_norm: str
    qkv: tuple[str, ...]  # three matrices, or one that holds them all
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # likewise, for a gate and what it multiplies
    mlp_out: str
    output_norms: tuple[str, str] | None = None  # of the attention's and the MLP's results
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    is_transposed: bool = False  # its matrices are [inputs, outputs]


LLAMA = WeightNames(
    roots=("model.", "", "model.text_model.", "model.language_model.", "language_model.model."),
    layers="layers",
    embedding="embed_tokens",
    outer_norm="norm",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)
PHI3 = replace(LLAMA, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))
GEMMA = replace(
    LLAMA,
    norm="rms_plus_one",
    mlp_norm="pre_feedforward_layernorm",
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
)
GPT2 = WeightNames(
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
BERT = WeightNames(
    roots=("", "bert.", "roberta."),
    layers="encoder.layer",
    embedding="embeddings.word_embeddings",
    positions="embeddings.position_embeddings",
    segments="embeddings.token_type_embeddings",
    outer_norm="embeddings.LayerNorm",
    attention_norm="attention.output.LayerNorm",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    mlp_norm="output.LayerNorm",
    mlp_in=("intermediate.dense",),
    mlp_out="output.dense",
    norm="layer",
)
SIGLIP = WeightNames(
    roots=("model.vision_model.",),
    layers="encoder.layers",
    embedding="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    outer_norm="post_layernorm",
    attention_norm="layer_norm1",
    qkv=LLAMA.qkv,
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
    norm="layer",
)
