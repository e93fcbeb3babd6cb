"""What the engine needs to know about a checkpoint, with no reference to transformers."""

from typing import Any

import msgspec


class ModelShape(msgspec.Struct, frozen=True, kw_only=True):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # one for each rotated pair, with any scaling already applied
    rope_scale: float = 1.0
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


class TokenizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    serialized: str  # a `tokenizers.Tokenizer`, as JSON
    split_special_tokens: bool = False
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # bos_token and its like, for the template


class ModelDescription(msgspec.Struct, frozen=True, kw_only=True):
    shape: ModelShape
    tokenizer: TokenizerSpec
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}
