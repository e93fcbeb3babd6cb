"""How an embedder, a reranker or a classifier reads its texts, and turns hidden states into its answer."""

from typing import Any, Literal

import msgspec

Method = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Function = Literal["identity", "tanh", "sigmoid", "relu", "gelu", "silu"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
Side = Literal["left", "right"]


class Projection(msgspec.Struct, frozen=True):
    """A layer after pooling."""

    name: str  # of its tensors
    outputs: int
    has_bias: bool = True
    then: Function = "identity"  # the activation after it
    folder: str = ""  # the subfolder of the checkpoint that has its tensors
    kind: Literal["linear", "layer_norm", "normalize", "logit_score"] = "linear"
    has_residual: bool = False
    eps: float = 1e-5  # of a layer norm
    token_ids: tuple[int, ...] = ()  # a logit score is the first id's logit, minus that of any second id


class Templating(msgspec.Struct, frozen=True, kw_only=True):
    """How texts are put into the chat template."""

    content_format: Literal["auto", "flat", "structured"] = "auto"
    variables: dict[str, Any] = {}
    restores_suffix: bool = True  # the template's last tokens are put back after truncation
    is_optional: bool = False  # no file asks for the template, so it is used only if it renders a pair


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """How texts become tokens."""

    prompts: dict[str, str] = {}
    default_prompt: str = ""
    templating: Templating | None = None
    lowercases: bool = False
    adds_special_tokens: bool = True
    has_token_types: bool = False
    truncation_side: Side | None = None  # None until the tokenizer has been asked
    lengths: dict[str, int] = {}  # by task, where one has a limit of its own; "" is no task
    special_token_ids: tuple[int, ...] = ()


class Pooling(msgspec.Struct, frozen=True, kw_only=True):
    """How a sequence's hidden states become one vector, or a score for each label."""

    methods: tuple[Method, ...]  # their results are concatenated
    includes_prompt: bool = True  # the tokens of a task's prompt are pooled too
    trailing_pad_id: int | None = None  # a decoder's classifier reads the last token that is not this one
    projections: tuple[Projection, ...] = ()
    normalizes: bool = False
    truncate_dim: int | None = None
    similarity: Similarity = "cosine"
    labels: tuple[str, ...] = ()  # of a model that scores, and does not embed. One with a single label also reranks
    label_activation: Literal["identity", "sigmoid", "softmax"] = "softmax"
    score_activation: Literal["identity", "tanh", "sigmoid"] = "identity"
    reading: Reading = Reading()
    trained_length: int | None = None  # the default context length

    @property
    def scores_pairs(self) -> bool:
        return len(self.labels) == 1
