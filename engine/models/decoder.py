"""The decoder-only transformer of Llama and its relatives."""

from collections.abc import Sequence
from typing import Generic

import torch
from torch import Tensor

from continuo.configs.model import ModelShape
from continuo.engine.models.weights import Weights
from continuo.kernels.ops import Batch, HeadNorm, KVCache, Matrix, Ops
from continuo.kernels.quantize import bytes_per_weight

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TABLE_BITS = 8  # for the embeddings and the head of any quantised model: 4 bits cost too much quality there


def weight_bytes(shape: ModelShape, dtype: torch.dtype, bits: int | None) -> int:
    if not bits:
        return shape.num_parameters * dtype.itemsize
    tables = shape.num_table_parameters
    return int(tables * bytes_per_weight(_TABLE_BITS) + (shape.num_parameters - tables) * bytes_per_weight(bits))


class Layer(Generic[Matrix]):
    def __init__(self, shape: ModelShape, ops: Ops[Matrix], weights: Weights, prefix: str, bits: int | None) -> None:
        def norm(name: str) -> Tensor:
            return ops.pack_vector(weights.read(f"{prefix}.{name}.weight", shape.hidden_size))

        def fused(block: str, inputs: int, has_bias: bool, **outputs: int) -> Matrix:
            parts = {f"{prefix}.{block}.{name}": size for name, size in outputs.items()}
            bias = torch.cat([weights.read(f"{name}.bias", size) for name, size in parts.items()]) if has_bias else None
            matrices = [weights.read(f"{name}.weight", size, inputs) for name, size in parts.items()]
            return ops.pack_matrix(matrices, bias, bits)

        hidden, inner = shape.hidden_size, shape.intermediate_size
        queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        self.attention_norm = norm("input_layernorm")
        self.qkv = fused("self_attn", hidden, shape.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self.head_norm = None
        if shape.head_norm:
            both = [weights.read(f"{prefix}.self_attn.{name}.weight", shape.head_dim) for name in ("q_norm", "k_norm")]
            self.head_norm = HeadNorm(ops.pack_vector(torch.cat(both)), shape.norm_eps)
        self.attention_out = fused("self_attn", queries, shape.attention_bias, o_proj=hidden)
        self.mlp_norm = norm("post_attention_layernorm")
        self.gate_and_up = fused("mlp", hidden, shape.mlp_bias, gate_proj=inner, up_proj=inner)
        self.down = fused("mlp", inner, shape.mlp_bias, down_proj=hidden)


class Decoder(Generic[Matrix]):
    def __init__(self, shape: ModelShape, ops: Ops[Matrix], weights: Weights, bits: int | None = None) -> None:
        self.shape, self.ops = shape, ops
        self._embedding, self._head = _embedding_and_head(shape, ops, weights, bits and _TABLE_BITS)
        self._layers = [Layer(shape, ops, weights, f"model.layers.{i}", bits) for i in range(shape.num_layers)]
        self._final_norm = ops.pack_vector(weights.read("model.norm.weight", shape.hidden_size))

    def forward(self, batch: Batch, caches: Sequence[KVCache], rope: Tensor) -> Tensor:
        """The logits for `batch.sample_indices`."""
        ops, eps, scale = self.ops, self.shape.norm_eps, self.shape.head_dim**-0.5
        residual, update = ops.embed(self._embedding, batch), None
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.linear(ops.rms_norm(residual, update, layer.attention_norm, eps), layer.qkv)
            ops.rope_and_cache(qkv, rope, cache, batch, layer.head_norm)
            attended = ops.attention(qkv, cache, batch, scale)
            if layer is self._layers[-1]:  # the cache is written, so the other tokens have no more to give
                attended, residual = ops.select_sampled(attended, batch), ops.select_sampled(residual, batch)
            normed = ops.rms_norm(residual, ops.linear(attended, layer.attention_out), layer.mlp_norm, eps)
            update = ops.gated_linear(ops.linear(normed, layer.gate_and_up), layer.down)
        return ops.linear(ops.rms_norm(residual, update, self._final_norm, eps), self._head)


def _embedding_and_head(
    shape: ModelShape, ops: Ops[Matrix], weights: Weights, bits: int | None
) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may store either matrix, or both. If the two differ, each is used, as in transformers."""
    names = [_EMBEDDING, _HEAD]
    if shape.tied_embeddings:
        names = [name for name in names if name in weights] or [_EMBEDDING]
    first, *others = (weights.read(name, shape.vocab_size, shape.hidden_size) for name in names)
    embedding = ops.pack_matrix([first], bits=bits)
    shared = shape.tied_embeddings and all(torch.equal(first, other) for other in others)
    return embedding, embedding if shared else ops.pack_matrix(others, bits=bits)
