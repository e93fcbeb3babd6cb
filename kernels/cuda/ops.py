"""The ops on Triton and cuBLAS. The residual stream is float32; all else has the model's type."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from continuo.configs.limits import BLOCK_SIZE
from continuo.kernels.cuda import matmul, quantized, rows, sampling
from continuo.kernels.cuda.attention import attention
from continuo.kernels.cuda.graphs import Capture, record_graphs
from continuo.kernels.cuda.launch import starts_early
from continuo.kernels.cuda.quantized import QuantizedMatrix
from continuo.kernels.ops import Batch, Forward, HeadNorm, KVCache, PlainMatrix, query_heads
from continuo.kernels.sampling import SamplingTables

Matrix = PlainMatrix | QuantizedMatrix


class TritonOps:
    name = "triton"

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        processors: int,
        deterministic: bool = False,
        capture: Capture | None = None,
    ) -> None:
        self.device = device
        self._dtype = dtype
        self._deterministic = deterministic
        self._processors = processors
        self._capture = capture
        self._layers_run = 0

    def pack_matrix(self, parts: Sequence[Tensor], bias: Tensor | None = None, bits: int | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self._dtype, copy=True)
        if bits:
            return quantized.pack(parts, bias, bits, self.device)
        sizes = [len(part) for part in parts]
        weight = self._empty(sum(sizes), parts[0].shape[1])
        for piece, part in zip(torch.split(weight, sizes), parts, strict=True):
            piece.copy_(part)
        return PlainMatrix(weight, bias)

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return KVCache(self._empty(num_blocks, 2, num_kv_heads, BLOCK_SIZE, head_dim).zero_(), num_kv_heads, head_dim)

    def embed(self, table: Matrix, batch: Batch) -> Tensor:
        tokens, width = batch.sizes[0], table.inputs if isinstance(table, QuantizedMatrix) else table.weight.shape[1]
        out = torch.empty(tokens, width, dtype=torch.float32, device=self.device)
        inputs = (batch.token_ids, batch.token_rows, batch.positions)
        if isinstance(table, QuantizedMatrix):
            quantized.embed(table, inputs, out)
        else:
            rows.embed[(tokens,)](table.weight, *inputs, out, batch.token_ids.stride(0), **_whole_row(width))
        return out

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        if isinstance(matrix, QuantizedMatrix):
            return quantized.linear(x, matrix, self._processors, self._deterministic)
        if self._deterministic:
            return matmul.invariant_linear(x, matrix, self._processors)
        return functional.linear(x, *matrix)

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        out = self._empty(*residual.shape)
        operands = (residual, out if update is None else update, weight, out, eps)
        rows.rms_norm[(len(out),)](
            *operands, ADDS=update is not None, launch_pdl=starts_early(), **_whole_row(len(weight))
        )
        return out

    def gated_linear(self, gate_and_up: Tensor, matrix: Matrix) -> Tensor:
        width, block = gate_and_up.shape[1] // 2, 1024
        out = self._empty(len(gate_and_up), width)
        rows.gated_silu[len(out), triton.cdiv(width, block)](
            gate_and_up, out, WIDTH=width, BLOCK=block, launch_pdl=starts_early()
        )
        return self.linear(out, matrix)

    def rope_and_cache(
        self, qkv: Tensor, rope: Tensor, cache: KVCache, batch: Batch, norm: HeadNorm | None = None
    ) -> None:
        heads_at_once = 16
        rows.rope_and_cache[len(qkv), triton.cdiv(qkv.shape[1] // cache.head_dim, heads_at_once)](
            *(qkv, rope, cache.data, norm.weights if norm else rope, batch.token_rows, batch.positions),
            *(batch.block_tables, batch.block_tables.stride(0), norm.eps if norm else 0.0),
            NORMS=norm is not None,
            HEADS=query_heads(qkv, cache),
            KV_HEADS=cache.num_kv_heads,
            DIM=cache.head_dim,
            PAGE=BLOCK_SIZE,
            BLOCK_HEADS=heads_at_once,
            BLOCK_HALF=triton.next_power_of_2(cache.head_dim // 2),
            launch_pdl=starts_early(),
        )

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        self._layers_run += 1
        return attention(qkv, cache, batch, scale, self._processors, self._deterministic)

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        return x if len(x) == len(batch.sample_indices) else x.index_select(0, batch.sample_indices)

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        return sampling.sample(logits, tables, batch)

    def progress(self) -> int:
        return self._layers_run

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        return record_graphs(forward, capacity, self._capture) if self._capture else forward

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self._dtype, device=self.device)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}
