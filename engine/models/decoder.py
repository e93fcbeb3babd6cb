"""The decoder-only transformer, which normalises before each half of a layer."""

import itertools
from typing import Any

import torch
from torch import Tensor

from continuo.engine.models.layer import Layers
from continuo.engine.models.loader import Linear, Loader
from continuo.engine.models.model import ModelState
from continuo.kernels.ops import Batch
from continuo.kernels.quantize import as_floats

_HEADS = ("lm_head", "language_model.lm_head")


class Decoder:
    is_recordable = True

    def __init__(self, load: Loader) -> None:
        self.shape, self.ops = shape, ops = load.shape, load.ops
        self._shards = load.shards
        self._embedding, self._head = _embedding_and_head(load)
        self._positions = None
        if name := load.layout.positions:
            self._positions = ops.pack_vector(load.read(f"{name}.weight", shape.max_positions, shape.hidden_size))
        self._layers = Layers(load)
        self._final_norm = load.norm(load.layout.outer_norm, shape.logit_scale if self._head else 1.0)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        return self._layers.new_state(num_blocks, max_model_len)

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        ops, shape, scale = self.ops, self.shape, self.shape.residual_scale
        residual = self._shards.embed(ops, self._embedding, batch, shape.vocab_size, shape.embedding_scale)
        adapters = state.adapter_choices(ops, batch)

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


def _embedding_and_head(load: Loader) -> tuple[Any, Linear | None]:
    """A tied checkpoint may store either matrix, or both. If the two differ, each is used, as in transformers."""
    shape, weights, name = load.shape, load.source.weights, f"{load.layout.embedding}.weight"
    sizes, stored_head = (shape.vocab_size, shape.hidden_size), next(filter(weights.has_matrix, _HEADS), None)
    rows, head = load.shards.rows(shape.vocab_size), None
    if shape.tied_embeddings:
        load.tie(f"{stored_head or _HEADS[0]}.weight", name, *sizes)
    if shape.pooling:
        return load.table(load.read(name, *sizes, rows=rows)), None
    if stored_head or not shape.tied_embeddings:
        head = as_floats(weights.read_matrix(stored_head or _HEADS[0], *sizes, rows))
    is_only_head = shape.tied_embeddings and name not in load
    first = head if head is not None and is_only_head else load.read(name, *sizes, rows=rows)
    embedding = matrix = load.table(first)
    if head is not None and not (shape.tied_embeddings and torch.equal(first, head)):
        matrix = load.table(head)
    linear = load.source.adapted(matrix, [(_HEADS, shape.vocab_size)], shape.hidden_size, rows)
    return embedding, load.source.joined(linear, shape.vocab_size)
