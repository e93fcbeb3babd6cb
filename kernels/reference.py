"""The ops in plain torch: the definition that the fast kernels are tested against.

torch picks its summation order by shape, so these results are close across batches, not identical.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.kernels.ops import Batch, Forward, HeadNorm, KVCache, PlainMatrix, query_heads
from continuo.kernels.quantize import quantize
from continuo.kernels.reference_sampling import sample_rows
from continuo.kernels.sampling import SamplingTables


class ReferenceOps:
    name = "reference"

    def __init__(self, cache_dtype: torch.dtype) -> None:
        self.device = torch.device("cpu")
        self._cache_dtype = cache_dtype
        self._layers_run = 0

    def pack_matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None, bits: int | None = None) -> PlainMatrix:
        weight = torch.cat(list(parts)).float()
        if bits:
            weight = quantize(weight, bits).restored(weight.shape[1])
        return PlainMatrix(weight, None if bias is None else self.pack_vector(bias))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        data = torch.empty(num_blocks, BLOCK_SIZE, 2, num_kv_heads, head_dim, dtype=self._cache_dtype)
        return KVCache(data, num_kv_heads, head_dim)

    def embed(self, table: PlainMatrix, batch: Batch) -> Tensor:
        return table.weight[batch.token_ids[batch.token_rows, batch.positions]]

    def linear(self, x: Tensor, matrix: PlainMatrix) -> Tensor:
        return functional.linear(x, *matrix)

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return functional.rms_norm(residual, weight.shape, weight, eps)

    def gated_linear(self, gate_and_up: Tensor, matrix: PlainMatrix) -> Tensor:
        gate, up = gate_and_up.chunk(2, dim=1)
        return self.linear(functional.silu(gate) * up, matrix)

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor, cache: KVCache, batch: Batch, norm: HeadNorm | None = None
    ) -> None:
        heads = qkv.view(len(qkv), -1, cache.head_dim)
        cos, sin = rope[batch.positions, None].chunk(2, dim=2)
        rotated = heads[:, : -cache.num_kv_heads]
        if norm:
            for part, weight in zip(
                rotated.tensor_split([query_heads(qkv, cache)], 1), norm.weights.chunk(2), strict=True
            ):
                part.copy_(functional.rms_norm(part, weight.shape, weight, norm.eps))
        a, b = rotated.chunk(2, dim=2)
        rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
        largest = torch.finfo(cache.data.dtype).max
        keys_and_values = torch.unflatten(heads[:, query_heads(qkv, cache) :], 1, (2, -1)).clamp(-largest, largest)
        blocks = batch.block_tables[batch.token_rows, batch.positions // BLOCK_SIZE]
        cache.data[blocks, batch.positions % BLOCK_SIZE] = keys_and_values.to(cache.data.dtype)

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        self._layers_run += 1
        queries = qkv.view(len(qkv), -1, cache.head_dim)[:, : query_heads(qkv, cache)]
        outputs = []
        for start, end in pairwise(batch.query_starts.tolist()):
            positions = batch.positions[start:end]
            length = int(positions[-1]) + 1
            blocks = batch.block_tables[batch.token_rows[start], : blocks_for(length)]
            keys, values = cache.data[blocks].flatten(0, 1)[:length].float().permute(1, 2, 0, 3)
            visible = torch.arange(length) <= positions[:, None]
            attended = functional.scaled_dot_product_attention(
                queries[start:end].transpose(0, 1), keys, values, visible, scale=scale, enable_gqa=True
            )
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.sample_indices]

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        return sample_rows(logits, tables, batch)

    def progress(self) -> int:
        return self._layers_run

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        return forward
