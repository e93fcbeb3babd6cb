"""What the runner asks of a model, and what it gives one."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from continuo.configs.model import ModelConfig, Rope
from continuo.kernels.ops import Batch, KVCache, Ops


@dataclass(frozen=True, slots=True)
class Routes:
    """Where a pass leaves each token's experts."""

    choices: Tensor  # [layers with experts, tokens, 2 * experts for a token], as `Ops.topk_router` gives them
    counting: Tensor  # [tokens]

    def note(self, ops: Ops[Any], layer: int, choices: Tensor) -> None:
        ops.gather_rows(choices, self.counting[: len(choices)], into=self.choices[layer, : len(choices)])


@dataclass(slots=True)
class ModelState:
    """The tensors that stay in place from step to step, so that a recorded pass finds them."""

    caches: list[KVCache]
    ropes: dict[Rope, Tensor]
    adapters: Tensor | None = None  # [rows, 2]: each row's adapter, as a choice for `Ops.grouped_mlp`
    places: Tensor | None = None  # [tokens]: into an encoder's table of token types and positions
    long_rope_rows: Tensor | None = None  # [tokens]: into a LongRoPE table
    image_features: Tensor | None = None  # [tokens, hidden]: those of this step's image tokens
    image_indices: Tensor | None = None  # [tokens]: into those, or -1
    routes: Routes | None = None

    def adapter_choices(self, ops: Ops[Any], batch: Batch) -> Tensor | None:
        return None if self.adapters is None else ops.gather_rows(self.adapters, batch.token_rows)


class Model(Protocol):
    shape: ModelConfig
    ops: Ops[Any]
    is_recordable: bool  # its forward pass is made of ops alone

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState: ...

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        """The logits for `batch.sample_indices`; or, if the model pools, every token's hidden state."""
