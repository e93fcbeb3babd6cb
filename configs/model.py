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
    renormalizes: bool = True  # the chosen ones' weights add up to one
    dense_layers: tuple[int, ...] = ()


class WeightScheme(msgspec.Struct, frozen=True):
    """The levels that some of a checkpoint's matrices were rounded to."""

    bits: int
    is_float: bool = False
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale, if the config says
    targets: tuple[str, ...] = ("Linear",)  # as compressed-tensors has them: names, "re:" patterns and classes


class StoredQuantization(msgspec.Struct, frozen=True):
    """How a checkpoint that was published quantised keeps its matrices."""

    method: Literal["awq", "gptq", "gptq_v2", "fp8", "compressed-tensors"]
    schemes: tuple[WeightScheme, ...]
    ignored: tuple[str, ...] = ()
    # What floats beside a scale are: an error, weights that are yet to be rounded, or the final weights.
    status: Literal["compressed", "uncompressed", "decompressed"] = "compressed"

    @property
    def bits(self) -> int | None:
        """Of its widest levels, or None if its matrices are known to be floats."""
        return None if self.status == "decompressed" else max((scheme.bits for scheme in self.schemes), default=None)

    def scheme_for(self, module: str, class_name: str) -> WeightScheme | None:
        """Chooses as compressed-tensors does: by a module's name, or else by a pattern, or else by its class."""

        def matches(target: str) -> bool:
            is_pattern = target.startswith("re:")
            return bool(re.match(target[3:], module)) if is_pattern else target in (module, class_name)

        if any(map(matches, self.ignored)):
            return None
        found = {target: scheme for scheme in self.schemes for target in scheme.targets if matches(target)}
        return found[min(found, key=lambda target: (target == class_name, "re:" in target, target))] if found else None


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """Idefics3's: an image is cut into square tiles, and each tile becomes `tokens_per_tile` tokens."""

    tower: "ModelConfig"
    tile_size: int
    patch_size: int
    merged: int  # patches to a token, along each side
    longest_edge: int  # an image is scaled to this first, unless it is 0
    splits: bool
    resample: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    token_id: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_size // self.patch_size // self.merged) ** 2


class ModelConfig(msgspec.Struct, frozen=True, kw_only=True):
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
    windows: tuple[int, ...] = ()  # for each layer
    is_causal: bool = True
    position_offset: int = 0  # into a table of learned positions
    num_segments: int = 0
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
        """Of one token's experts."""
        return len(self.expert_layers), self.experts.per_token if self.experts else 0

    @property
    def needs_whole_prompts(self) -> bool:
        """Then a prompt is neither chunked nor cached."""
        return not self.is_causal or bool(self.pooling and self.pooling.methods != ("lasttoken",))

    @property
    def num_parameters(self) -> int:
        """In the matrices, which are all but a trace of them."""
        each = map(self.experts_in, range(self.num_layers))
        inner = sum(own.count * own.intermediate_size if own else self.intermediate_size for own in each)
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim * self.num_layers
        in_layers = self.hidden_size * (attention + (2 + self.activation.is_gated) * inner)
        return in_layers + self.num_table_parameters + self.other_parameters

    @property
    def num_table_parameters(self) -> int:
        """In the embeddings and the output head."""
        return self.hidden_size * self.vocab_size * (1 if self.tied_embeddings or self.pooling else 2)


class ModelDescription(msgspec.Struct, frozen=True, kw_only=True):
    shape: ModelConfig
    tokenizer: TokenizerSpec | None  # None with --skip-tokenizer-init
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = {}

    @property
    def num_token_ids(self) -> int:
        """The model may have padding rows, and the tokenizer may have tokens that the model lacks."""
        return max(self.shape.vocab_size, self.tokenizer.size if self.tokenizer else 0)
