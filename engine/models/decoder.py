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
        self._embedding, self._head = _embedding_and_head(load)
        self._positions = None
        if name := load.layout.positions:
            self._positions = ops.pack_vector(load.read(f"{name}.weight", shape.max_positions, shape.hidden_size))
        self._layers = Layers(load)
        self._final_norm = load.norm(load.layout.outer_norm, shape.logit_scale if self._head else 1.0)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        return self._layers.new_state(num_blocks, max_model_len)

    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        ops, scale = self.ops, self.shape.residual_scale
        residual, adapters = (
            ops.embed(self._embedding, batch, self.shape.embedding_scale),
            state.adapter_choices(ops, batch),
        )
        if state.image_features is not None and state.image_indices is not None:
            ops.gather_rows(state.image_features, state.image_indices[: len(residual)], into=residual)
        update = None if self._positions is None else ops.gather_rows(self._positions, batch.positions)
        for layer, cache in zip(self._layers, itertools.cycle(state.caches)):
            attended = layer.attend(
                ops.norm(residual, update, layer.attention_norm, scale), batch, cache, state, adapters
            )
            if (
                self._head and layer is self._layers[-1]
            ):  # the cache is written, so the other tokens have no more to give
                attended, residual = ops.select_sampled(attended, batch), ops.select_sampled(residual, batch)
                adapters = None if adapters is None else ops.select_sampled(adapters, batch)
            update = layer.mlp(ops.norm(residual, layer.project(attended, adapters), layer.mlp_norm, scale), adapters)
        hidden = ops.norm(residual, update, self._final_norm, scale)
        if not self._head:
            return hidden
        logits = self._head(hidden, adapters)
        return ops.soft_cap(logits, self.shape.logit_cap) if self.shape.logit_cap else logits


def _embedding_and_head(load: Loader) -> tuple[Any, Linear | None]:
    """A tied checkpoint may store either matrix, or both. If the two differ, each is used, as in transformers."""
    shape, weights, name = load.shape, load.source.weights, f"{load.layout.embedding}.weight"
    sizes, stored_head = (shape.vocab_size, shape.hidden_size), next(filter(weights.has_matrix, _HEADS), None)
    if shape.pooling:
        return load.table(load.read(name, *sizes)), None
    head = (
        as_floats(weights.read_matrix(stored_head or _HEADS[0], *sizes))
        if stored_head or not shape.tied_embeddings
        else None
    )
    first = head if head is not None and shape.tied_embeddings and name not in load else load.read(name, *sizes)
    embedding = matrix = load.table(first)
    if head is not None and not (shape.tied_embeddings and torch.equal(first, head)):
        matrix = load.table(head)
    return embedding, load.source.adapted(matrix, [(_HEADS, shape.vocab_size)], shape.hidden_size)
