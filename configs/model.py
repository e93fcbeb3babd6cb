"""What the engine needs to know about a checkpoint, with no reference to transformers."""

import re
from typing import Any, Literal, NamedTuple

import msgspec

from continuo.configs.pooling import Pooling
from continuo.configs.tokenizer import TokenizerSpec


class Activation(NamedTuple):
    function: Literal["silu", "gelu_tanh", "gelu"] = "silu"
    is_gated: bool = True


class Attention(NamedTuple):
    """The options of one layer's attention."""

    scale: float
    window: int = 0  # the keys that a query sees, counting its own; 0 is all
    cap: float = 0.0  # scores become cap * tanh(score / cap)
    is_causal: bool = True  # or else a query sees its whole sequence, which must be in one step


class Rope(msgspec.Struct, frozen=True):
    frequencies: tuple[float, ...] = ()  # one for each rotated pair, with any scaling already applied
    scale: float = 1.0
    long_frequencies: tuple[float, ...] = ()  # LongRoPE's, for a sequence longer than `short_length`
    short_length: int = 0


class Experts(msgspec.Struct, frozen=True):
    count: int
    per_token: int
    intermediate_size: int
    renormalizes: bool = True  # the chosen experts' weights add up to one
    dense_layers: tuple[int, ...] = ()  # the layers that have a plain MLP


class WeightScheme(msgspec.Struct, frozen=True):
    """The quantisation of one group of a checkpoint's matrices."""

    bits: int
    is_float: bool = False
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale, if the config says
    targets: tuple[str, ...] = ("Linear",)  # as compressed-tensors has them: names, "re:" patterns and classes


class StoredQuantization(msgspec.Struct, frozen=True):
    """How a checkpoint that was published quantised keeps its matrices."""

    method: Literal["awq", "gptq", "gptq_v2", "fp8", "compressed-tensors"]
    schemes: tuple[WeightScheme, ...]
    ignored: tuple[str, ...] = ()
    # Says what float weights stored beside a scale mean. In order: an error, yet to be rounded, or final.
    status: Literal["compressed", "uncompressed", "decompressed"] = "compressed"

    @property
    def bits(self) -> int | None:
        """The bits of the widest levels, or None if the matrices are known to be floats."""
        return None if self.status == "decompressed" else max((scheme.bits for scheme in self.schemes), default=None)

    def scheme_for(self, module: str, class_name: str) -> WeightScheme | None:
        """Returns a module's scheme, as compressed-tensors chooses it: by name, then by pattern, then by class."""

        def matches(target: str) -> bool:
            if target.startswith("re:"):
                return bool(re.match(target.removeprefix("re:"), module))
            return target in (module, class_name)

        if any(map(matches, self.ignored)):
            return None
        found = {target: scheme for scheme in self.schemes for target in scheme.targets if matches(target)}
        if not found:
            return None
        most_specific = min(found, key=lambda target: (target == class_name, "re:" in target, target))
        return found[most_specific]


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """How Idefics3 takes an image: it is cut into square tiles, and each becomes `tokens_per_tile` tokens."""

    tower: "ModelConfig"
    tile_size: int
    patch_size: int
    merged: int  # patches to a token, along each side
    longest_edge: int  # an image is scaled to this first, unless it is 0
    splits: bool  # or else the whole image is one tile
    resample: int  # Pillow's number for the filter
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    token_id: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.patch_size // self.merged) ** 2


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A model's sizes and options, in one form for every family. A plain `config` is transformers'."""

    family: str | None = "llama"  # None runs through transformers
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    activation: Activation = Activation()
    rope: Rope = Rope()
    window_rope: Rope | None = None  # if layers with a window have their own
    scaled_positions: int = 0  # how far RoPE's scaling reaches, if --max-model-len asks for more than `max_positions`
    windows: tuple[int, ...] = ()  # each layer's sliding window, or 0 for full attention
    is_causal: bool = True
    position_offset: int = 0  # into a table of learned positions
    num_segments: int = 0  # an encoder's token types; 0 for a decoder
    tied_embeddings: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # queries and keys are normalised head by head
    attention_scale: float | None = None
    attention_cap: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    experts: Experts | None = None
    vision: Vision | None = None
    pooling: Pooling | None = None  # if the model embeds or scores, and does not generate
    other_parameters: int = 0  # that the sizes above do not account for
    stored_dtype: Literal["float32", "float16", "bfloat16"] = "bfloat16"  # as the config has it
    stored_quantization: StoredQuantization | None = None

    def attention(self, layer: int) -> Attention:
        window = self.windows[layer] if self.windows else 0
        return Attention(self.attention_scale or self.head_dim**-0.5, window, self.attention_cap, self.is_causal)

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    @property
    def expert_layers(self) -> list[int]:
        return [layer for layer in range(self.num_layers) if self.experts_in(layer)]

    @property
    def routes_shape(self) -> tuple[int, int]:
        """The shape of one token's routed experts: the MoE layers, and the experts chosen in each."""
        return len(self.expert_layers), self.experts.per_token if self.experts else 0

    @property
    def needs_whole_prompts(self) -> bool:
        """True for bidirectional attention and for pooling over all tokens.

        These disable chunked prefill and prefix caching.
        """
        return not self.is_causal or bool(self.pooling and self.pooling.methods != ("lasttoken",))

    @property
    def num_parameters(self) -> int:
        """The parameters in the matrices. Norms and biases are too few to count."""
        attention_rows = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        mlp_matrices = 3 if self.activation.is_gated else 2
        rows = 0  # of `hidden_size` each
        for layer in range(self.num_layers):
            experts = self.experts_in(layer)
            inner = experts.count * experts.intermediate_size if experts else self.intermediate_size
            rows += attention_rows + mlp_matrices * inner
        return rows * self.hidden_size + self.num_table_parameters + self.other_parameters

    @property
    def num_table_parameters(self) -> int:
        """The parameters in the embedding and the LM head."""
        num_tables = 1 if self.tied_embeddings or self.pooling else 2
        return num_tables * self.hidden_size * self.vocab_size


class ModelDescription(msgspec.Struct, frozen=True, kw_only=True):
    """All that a checkpoint's small files say. It is cached on disk, so a change needs a new CACHE_FORMAT_VERSION."""

    model_config: ModelConfig
    tokenizer: TokenizerSpec | None  # None with --skip-tokenizer-init
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}

    @property
    def num_token_ids(self) -> int:
        """The larger of the model's vocabulary, which may be padded, and the tokenizer's, which may have more."""
        return max(self.model_config.vocab_size, self.tokenizer.size if self.tokenizer else 0)
