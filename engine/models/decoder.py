"""The decoder-only transformer, which normalises before each half of a block."""

import itertools

from torch import Tensor

from continuo.engine.models.layers.block import Blocks
from continuo.engine.models.layers.embedding import load_embedding_and_head
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState
from continuo.kernels.ops import Batch


class Decoder:
    """A `Model` for the decoder families. One that pools has no head."""

    is_recordable = True

    def __init__(self, loader: Loader) -> None:
        model_config = loader.model_config
        self.model_config = model_config
        self.ops = loader.ops
        self._embedding, self._head = load_embedding_and_head(loader)
        self._positions = None
        if loader.names.positions:
            table = loader.read(
                f"{loader.names.positions}.weight", model_config.max_positions, model_config.hidden_size
            )
            self._positions = self.ops.pack_vector(table)
        self._blocks = Blocks(loader)
        self._final_norm = loader.norm(loader.names.outer_norm, model_config.logit_scale if self._head else 1.0)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        return self._blocks.new_state(num_blocks, max_model_len)

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        ops = self.ops
        scale = self.model_config.residual_scale
        adapters = state.adapter_choices(ops, batch)
        residual = self._embedding(batch, adapters)
        if state.image_features is not None and state.image_indices is not None:
            ops.gather_rows(state.image_features, state.image_indices[: len(residual)], into=residual)
        # `ops.norm` adds each update to the residual, in place, before it normalises.
        update = None if self._positions is None else ops.gather_rows(self._positions, batch.positions)

        for block, cache in zip(self._blocks, itertools.cycle(state.caches)):
            normed = ops.norm(residual, update, block.mixer_norm, scale)
            mixed = block.mix(normed, batch, cache, state, adapters)
            # Once the last cache is written, only the sampled tokens matter, unless every token's experts are wanted.
            if self._head and block is self._blocks[-1] and not state.routes:
                mixed = ops.select_sampled(mixed, batch)
                residual, adapters = self._select_sampled(residual, adapters, batch)
            normed = ops.norm(residual, block.project(mixed, adapters), block.ffn_norm, scale)
            update = block.ffn(normed, adapters, state.routes)

        hidden = ops.norm(residual, update, self._final_norm, scale)
        if not self._head:
            return hidden
        if state.routes:
            hidden, adapters = self._select_sampled(hidden, adapters, batch)
        logits = self._head(hidden, adapters)
        return ops.soft_cap(logits, self.model_config.logit_cap) if self.model_config.logit_cap else logits

    def _select_sampled(self, x: Tensor, adapters: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Keeps the sampled tokens' rows of `x`, and of their adapter choices."""
        x = self.ops.select_sampled(x, batch)
        if adapters is not None:
            adapters = self.ops.select_sampled(adapters, batch)
        return x, adapters
