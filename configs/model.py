"""What the engine needs to know about a checkpoint, with no reference to transformers."""

from typing import Any, Literal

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
    head_norm: bool = False  # queries and keys are normalised head by head
    stored_dtype: Literal["float32", "float16", "bfloat16"] = "bfloat16"  # as the config has it

    @property
    def num_parameters(self) -> int:
        """In the matrices, which are all but a trace of them."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * self.num_layers * (attention + 3 * self.intermediate_size) + self.num_table_parameters

    @property
    def num_table_parameters(self) -> int:
        """In the embeddings and the output head."""
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings else 2)


class ModelFiles(msgspec.Struct, frozen=True):
    """What a worker loads."""

    shape: ModelShape
    folder: bytes  # a path need not be valid Unicode
    draft: "ModelFiles | None" = None


class TokenizerSpec(msgspec.Struct, frozen=True, kw_only=True):
    serialized: str  # a `tokenizers.Tokenizer`, as JSON
    size: int = 0  # one more than its highest id
    split_special_tokens: bool = False
    chat_template: str | None = None
    tool_template: str | None = None  # if the model has another for conversations with tools
    special_tokens: dict[str, str] = {}  # bos_token and its like, for the template


class ModelDescription(msgspec.Struct, frozen=True, kw_only=True):
    shape: ModelShape
    tokenizer: TokenizerSpec | None  # None with --skip-tokenizer-init
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}

    @property
    def num_token_ids(self) -> int:
        """The model may have padding rows, and the tokenizer may have tokens that the model lacks."""
        return max(self.shape.vocab_size, self.tokenizer.size if self.tokenizer else 0)
