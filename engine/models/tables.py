"""A model's two tables with a row for each token: the embedding and the head."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.engine.models.adapter_tables import AdapterEmbeddings, AdapterHeads, take_tables
from continuo.engine.models.layers.lora import Table
from continuo.engine.models.loader import Linear, Loader
from continuo.engine.models.parallel import TensorParallel
from continuo.kernels.ops import Batch, Ops
from continuo.kernels.quantize import as_floats

_HEADS = ("lm_head", "language_model.lm_head")


@dataclass(frozen=True, slots=True)
class Embedding:
    ops: Ops[Any]
    shards: TensorParallel
    shape: ModelConfig
    matrix: Any
    changes: AdapterEmbeddings | None

    def __call__(self, batch: Batch, adapters: Tensor | None) -> Tensor:
        scale = self.shape.embedding_scale
        embedded = self.shards.embed(self.ops, self.matrix, batch, self.shape.vocab_size, scale)
        if self.changes is None or adapters is None:
            return embedded
        return self.changes.apply(embedded, batch, adapters, scale)


def load_embedding(load: Loader) -> Embedding:
    """Loads the embedding of a model that needs no head."""
    matrix = load.table(_read_embedding(load, load.shards.rows(load.shape.vocab_size)))
    changes, _ = _adapters_tables(load, head_name=None, is_tied=False)
    projections = load.shape.pooling.projections if load.shape.pooling else ()
    if changes and load.shape.tied_embeddings and any(layer.kind == "logit_score" for layer in projections):
        raise ValueError(
            f"an adapter changes {load.layout.embedding}, which is also the head that this reranker scores with; "
            "merge it into its model with PEFT's merge_and_unload"
        )
    return Embedding(load.ops, load.shards, load.shape, matrix, changes)


def load_embedding_and_head(load: Loader) -> tuple[Embedding, Linear | None]:
    """A tied checkpoint may store either matrix, or both. If the two differ, each is used, as in transformers."""
    shape, source = load.shape, load.source
    stored_head = next(filter(source.weights.has_matrix, _HEADS), None)
    head_name = stored_head or _HEADS[0]
    if shape.tied_embeddings:
        load.tie(f"{head_name}.weight", f"{load.layout.embedding}.weight", shape.vocab_size, shape.hidden_size)
    if shape.pooling:
        return load_embedding(load), None
    rows = load.shards.rows(shape.vocab_size)
    embedding = _read_embedding(load, rows)
    head = _read_head(load, head_name, rows) if stored_head or not shape.tied_embeddings else None
    is_tied = head is None or (shape.tied_embeddings and torch.equal(embedding, head))
    embedding_matrix = load.table(embedding)
    head_matrix = embedding_matrix if head is None or is_tied else load.table(head)
    changes, heads = _adapters_tables(load, head_name, is_tied)
    linear = source.adapted(head_matrix, [(_HEADS, shape.vocab_size)], shape.hidden_size, rows)
    return (
        Embedding(load.ops, load.shards, shape, embedding_matrix, changes),
        source.joined(replace(linear, heads=heads), shape.vocab_size),
    )


def _read_embedding(load: Loader, rows: Tensor | None) -> Tensor:
    shape, name = load.shape, load.layout.embedding
    stored_head = next(filter(load.source.weights.has_matrix, _HEADS), None)
    if shape.tied_embeddings and stored_head and name not in load:
        return _read_head(load, stored_head, rows)
    return load.read(f"{name}.weight", shape.vocab_size, shape.hidden_size, rows=rows)


def _read_head(load: Loader, name: str, rows: Tensor | None) -> Tensor:
    return as_floats(load.source.weights.read_matrix(name, load.shape.vocab_size, load.shape.hidden_size, rows))


def _adapters_tables(
    load: Loader, head_name: str | None, is_tied: bool
) -> tuple[AdapterEmbeddings | None, AdapterHeads | None]:
    adapters = load.source.adapters
    spellings = [root + load.layout.embedding for root in load.layout.roots]
    if not any(adapter.has_tables([*spellings, *_HEADS]) for adapter in adapters):
        return None, None
    embedding, head = Table(spellings, _read_embedding(load, None)), None
    if head_name:
        head = Table(_HEADS, embedding.weight if is_tied else _read_head(load, head_name, None))
    return take_tables(load.ops, adapters, embedding, head, is_tied, load.shards.rows(load.shape.vocab_size))
