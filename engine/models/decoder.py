"""The decoder-only transformer, which normalises before each half of a layer."""

import itertools

from torch import Tensor

from continuo.engine.models.layers.block import Layers
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState
from continuo.engine.models.tables import load_embedding_and_head
from continuo.kernels.ops import Batch


class Decoder:
    is_recordable = True

    def __init__(self, load: Loader) -> None:
        self.shape, self.ops = shape, ops = load.shape, load.ops
        self._embedding, self._head = load_embedding_and_head(load)
        self._positions = None
        if name := load.layout.positions:
            self._positions = ops.pack_vector(load.read(f"{name}.weight", shape.max_positions, shape.hidden_size))
        self._layers = Layers(load)
        self._final_norm = load.norm(load.layout.outer_norm, shape.logit_scale if self._head else 1.0)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        return self._layers.new_state(num_blocks, max_model_len)

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        ops, scale = self.ops, self.shape.residual_scale
        adapters = state.adapter_choices(ops, batch)
        residual = self._embedding(batch, adapters)

        def sampled(x: Tensor) -> Tensor:
            return ops.select_sampled(x, batch)

        if state.image_features is not None and state.image_indices is not None:
            ops.gather_rows(state.image_features, state.image_indices[: len(residual)], into=residual)
        update = None if self._positions is None else ops.gather_rows(self._positions, batch.positions)
        for layer, cache in zip(self._layers, itertools.cycle(state.caches)):
            normed = ops.norm(residual, update, layer.attention_norm, scale)
            attended = layer.attend(normed, batch, cache, state, adapters)
            # Once the last cache is written, the other tokens have no more to give but their experts.
            if self._head and layer is self._layers[-1] and not state.routes:
                attended, residual = sampled(attended), sampled(residual)
                adapters = None if adapters is None else sampled(adapters)
            normed = ops.norm(residual, layer.project(attended, adapters), layer.mlp_norm, scale)
            update = layer.mlp(normed, adapters, state.routes)
        hidden = ops.norm(residual, update, self._final_norm, scale)
        if not self._head:
            return hidden
        if state.routes:
            hidden, adapters = sampled(hidden), None if adapters is None else sampled(adapters)
        logits = self._head(hidden, adapters)
        return ops.soft_cap(logits, self.shape.logit_cap) if self.shape.logit_cap else logits
