"""The interface between the runner and a model."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from continuo.configs.model import ModelConfig, Rope
from continuo.kernels.ops import Batch, KVCache, Ops


@dataclass(frozen=True, slots=True)
class Routes:
    """The buffer in which a forward pass records the experts that each token was routed to."""

    choices: Tensor  # [MoE layers, tokens, 2 * experts for a token], as `Ops.topk_router` gives them
    token_indices: Tensor  # [tokens]: 0, 1, 2...

    def record(self, ops: Ops[Any], moe_index: int, choices: Tensor) -> None:
        """Copies one layer's choices into the buffer. It uses an op, so that a replayed pass copies them too."""
        num_tokens = len(choices)
        ops.gather_rows(choices, self.token_indices[:num_tokens], into=self.choices[moe_index, :num_tokens])


@dataclass(slots=True)
class ModelState:
    """The tensors that keep their addresses from step to step, so that a recorded pass finds them."""

    caches: list[KVCache]
    ropes: dict[Rope, Tensor]
    adapters: Tensor | None = None  # [rows, 2]: each row's adapter, as a choice for `Ops.grouped_mlp`
    position_rows: Tensor | None = None  # [tokens]: rows of an encoder's table of token types and positions
    long_rope_rows: Tensor | None = None  # [tokens]: rows of a LongRoPE table
    image_features: Tensor | None = None  # [tokens, hidden]: the embeddings of this step's image tokens
    image_indices: Tensor | None = None  # [tokens]: rows of `image_features`, or -1 for text
    routes: Routes | None = None

    def adapter_choices(self, ops: Ops[Any], batch: Batch) -> Tensor | None:
        """Returns each token's adapter as a choice for `Ops.grouped_mlp`, or None if no adapter is loaded."""
        return None if self.adapters is None else ops.gather_rows(self.adapters, batch.token_rows)


class Model(Protocol):
    model_config: ModelConfig
    ops: Ops[Any]
    is_recordable: bool  # its forward pass is made of ops alone

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        """Allocates the KV caches and the RoPE tables."""

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        """Returns the logits for `batch.sample_indices`, or every token's hidden state if the model pools."""
