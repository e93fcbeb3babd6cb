"""The ops on Triton and cuBLAS. The residual stream is float32; all else has the model's type."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import Activation, Attention
from continuo.kernels.cuda import experts, matmul, quantized, rows, sampling
from continuo.kernels.cuda.attention import attention
from continuo.kernels.cuda.graphs import Capture, record_graphs
from continuo.kernels.cuda.launch import starts_early
from continuo.kernels.cuda.quantized import QuantizedMatrix
from continuo.kernels.ops import (
    AllGather,
    Batch,
    Forward,
    HostWork,
    KVCache,
    MatrixGroup,
    Norm,
    PlainMatrix,
    QKNorm,
    query_heads,
    run_at_once,
)
from continuo.kernels.quantize import Weight, as_floats, shape_of
from continuo.kernels.sampling import SamplingTables

Matrix = PlainMatrix | QuantizedMatrix
_BLOCK = 1024  # values for a program of an elementwise kernel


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
        self.dtype = dtype
        self._deterministic = deterministic
        self._processors = processors
        self._capture = capture
        self._layers_run = 0

    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, bits: int | None = None) -> Matrix:
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if bits:
            return quantized.pack(parts, bias, bits, self.device)
        sizes = [shape_of(part)[0] for part in parts]
        weight = self._empty(sum(sizes), shape_of(parts[0])[1])
        for piece, part in zip(torch.split(weight, sizes), parts, strict=True):
            piece.copy_(as_floats(part))
        return PlainMatrix(weight, bias)

    def pack_group(self, members: Sequence[Sequence[Weight]], bits: int | None = None) -> MatrixGroup[Matrix]:
        return MatrixGroup((self.pack_matrix([part for parts in members for part in parts], bits=bits),), len(members))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True).contiguous()

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        return KVCache(self._empty(num_blocks, 2, num_kv_heads, BLOCK_SIZE, head_dim).zero_(), num_kv_heads, head_dim)

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Tensor:
        tokens = batch.sizes[0]
        width = table.inputs if isinstance(table, QuantizedMatrix) else table.weight.shape[1]
        out = torch.empty(tokens, width, dtype=torch.float32, device=self.device)
        inputs = (batch.token_ids, batch.token_rows, batch.positions)
        if isinstance(table, QuantizedMatrix):
            quantized.embed(table, inputs, out, scale)
        else:
            rows.embed[(tokens,)](table.weight, *inputs, out, batch.token_ids.stride(0), scale, **_whole_row(width))
        return out

    def gather_rows(self, table: Tensor, indices: Tensor, into: Tensor | None = None) -> Tensor:
        out = table.new_empty(len(indices), table.shape[1]) if into is None else into
        rows.gather_rows[(len(out),)](table, indices, out, KEEPS=into is not None, **_whole_row(table.shape[1]))
        return out

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        return self._product(x, matrix, activation, None)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._empty(len(x), x.shape[1] // 2 if activation.is_gated else x.shape[1])
        rows.activate[_blocks(out)](x, out, *activation, WIDTH=out.shape[1], BLOCK=_BLOCK, launch_pdl=starts_early())
        return out

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        out = self._empty(*residual.shape)
        operands = (residual, update, norm.weight, norm.bias, out, norm.eps, scale)
        rows.norm[(len(out),)](*operands, launch_pdl=starts_early(), **_whole_row(len(norm.weight)))
        return out

    def topk_router(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        out = logits.new_empty(len(logits), 2 * count, dtype=torch.float32)
        sizes = {"EXPERTS": logits.shape[1], "COUNT": count, "num_warps": 1}
        experts.topk_router[(len(out),)](logits, out, RENORMALIZES=renormalizes, launch_pdl=starts_early(), **sizes)
        return out

    def grouped_mlp(
        self,
        x: Tensor,
        choices: Tensor,
        matrices: tuple[MatrixGroup[Matrix], MatrixGroup[Matrix]],
        activation: Activation | None = None,
        into: Tensor | None = None,
        all_gather: AllGather | None = None,
    ) -> Tensor:
        count = choices.shape[1] // 2
        first, second = matrices
        size = first.size
        pairs = x.new_empty((size, len(x)), dtype=torch.int32)
        counts = x.new_empty(size, dtype=torch.int32)
        options = {"COUNT": count, "BLOCK": _BLOCK, "launch_pdl": starts_early()}
        experts.group_pairs[(size,)](choices, pairs, counts, len(x), **options)
        groups = experts.Groups(pairs, counts, len(x) * count)
        hidden = self._product(x, first.matrices[0], None, groups)
        if all_gather:
            gathered = all_gather(hidden.view(len(x), count * hidden.shape[1]))
            hidden = gathered.view(len(hidden), gathered.shape[1] // count)
        results = self._product(hidden, second.matrices[0], activation, groups)
        out = self._empty(len(x), results.shape[1]) if into is None else into
        experts.add_choices[_blocks(out)](results, choices, out, ADDS=into is not None, WIDTH=out.shape[1], **options)
        return out

    def on_host(self, x: Tensor, width: int, work: HostWork) -> Tensor:
        return run_at_once(x, width, work)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rows.soft_cap[_blocks(x)](x, CAP=cap, WIDTH=x.shape[1], BLOCK=_BLOCK)
        return x

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: KVCache,
        batch: Batch,
        norm: QKNorm | None = None,
        rope_rows: Tensor | None = None,
    ) -> None:
        rope_rows = batch.positions if rope_rows is None else rope_rows
        heads_at_once = 16
        rows.rope_and_cache[len(qkv), triton.cdiv(qkv.shape[1] // cache.head_dim, heads_at_once)](
            *(qkv, rope, rope_rows, cache.data, norm.weights if norm else rope, batch.token_rows, batch.positions),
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

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, kind: Attention) -> Tensor:
        self._layers_run += 1
        return attention(qkv, cache, batch, kind, self._processors, self._deterministic)

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        return x if len(x) == len(batch.sample_indices) else x.index_select(0, batch.sample_indices)

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        return sampling.sample(logits, tables, batch)

    def progress(self) -> int:
        return self._layers_run

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        return record_graphs(forward, capacity, self._capture) if self._capture else forward

    def _product(
        self, x: Tensor, matrix: Matrix, activation: Activation | None, groups: experts.Groups | None
    ) -> Tensor:
        x = self.activate(x, activation) if activation else x
        if isinstance(matrix, QuantizedMatrix):
            return quantized.linear(x, matrix, self._processors, self._deterministic, groups)
        if self._deterministic or groups:
            return matmul.invariant_linear(x, matrix, self._processors, groups)
        return functional.linear(x, *matrix)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _blocks(x: Tensor) -> tuple[int, int]:
    return len(x), triton.cdiv(x.shape[1], _BLOCK)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}
