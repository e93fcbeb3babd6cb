"""The ops on Triton and cuBLAS. The residual stream is float32; all else has the model's type."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor
from torch.nn import functional

from continuo.configs.layers import Activation, Attention, Function, Routing
from continuo.kernels.cuda import experts, kv_cache, matmul, quantized, rope, rows, sampling, states
from continuo.kernels.cuda.attention import attention
from continuo.kernels.cuda.graphs import Capture, record_graphs
from continuo.kernels.cuda.launch import starts_early
from continuo.kernels.cuda.matrices import Matrix, pack_pieces
from continuo.kernels.ops import (
    NO_EXTRAS,
    AllGather,
    AttentionExtras,
    Batch,
    Convolution,
    Forward,
    HeadNorm,
    HostWork,
    KVCache,
    MatrixGroup,
    Norm,
    PlainMatrix,
    Recurrence,
    Rotation,
    StateCache,
    T,
    run_at_once,
)
from continuo.kernels.quantize import Weight
from continuo.kernels.sampling import SamplingTables

_BLOCK = 1024  # values for a program of an elementwise kernel


class TritonOps:
    name = "triton"
    replays_in_place = False  # each graph has tensors of its own, and other batches run eagerly

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        processors: int,
        deterministic: bool = False,
        capture: Capture | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        if cache_dtype not in (None, dtype, torch.int8):
            raise ValueError(f"the KV cache of a model in {dtype} has that type or torch.int8, not {cache_dtype}")
        self.device = device
        self.dtype = dtype
        self._cache_dtype = cache_dtype or dtype
        self._deterministic = deterministic
        self._processors = processors
        self._capture = capture
        self._ops_run = 0

    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, is_exact: bool = False) -> Matrix:
        return pack_pieces([parts], None if bias is None else bias[None], self.dtype, self.device)

    def pack_group(self, members: Sequence[Sequence[Weight]], biases: Tensor | None = None) -> MatrixGroup[Matrix]:
        return MatrixGroup((pack_pieces(members, biases, self.dtype, self.device),), len(members))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True).contiguous()

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int, latent_dim: int = 0) -> KVCache:
        return kv_cache.new_cache(num_blocks, num_kv_heads, head_dim, latent_dim, self._cache_dtype, self.device)

    def new_state_cache(self, num_slots: int, size: int) -> StateCache:
        return StateCache(torch.zeros(num_slots, size, dtype=torch.float32, device=self.device))

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Tensor:
        out = torch.empty(batch.sizes[0], table.inputs, dtype=torch.float32, device=self.device)
        inputs = (batch.token_ids, batch.token_rows, batch.positions)
        for weights, ids, _ in table.pieces:
            if isinstance(weights, PlainMatrix):
                sizes = (batch.token_ids.stride(0), ids.start, len(weights.weight))
                rows.embed[(len(out),)](weights.weight, *inputs, out, *sizes, scale, **_whole_row(table.inputs))
            else:
                quantized.embed(weights, ids.start, inputs, out, scale)
        return out

    def gather_rows(self, table: Tensor, indices: Tensor, into: Tensor | None = None) -> Tensor:
        out = table.new_empty(len(indices), table.shape[1]) if into is None else into
        rows.gather_rows[(len(out),)](table, indices, out, KEEPS=into is not None, **_whole_row(table.shape[1]))
        return out

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        self._ops_run += 1
        return self._product(x, matrix, activation, None)

    def linear_by_head(self, x: Tensor, matrices: MatrixGroup[Matrix]) -> Tensor:
        # Each head of each row is a pair that has chosen its own matrix.
        heads = matrices.size
        pairs = torch.arange(len(x) * heads, dtype=torch.int32, device=self.device).view(len(x), heads).T.contiguous()
        groups = experts.Groups(pairs, pairs.new_full((heads,), len(x)), pairs.numel())
        out = self._product(x.view(len(x) * heads, x.shape[1] // heads), matrices.matrices[0], None, groups)
        return out.view(len(x), heads * out.shape[1])

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        out = self._empty(len(x), x.shape[1] // 2 if activation.is_gated else x.shape[1])
        rows.activate[_blocks(out)](x, out, *activation, WIDTH=out.shape[1], BLOCK=_BLOCK, launch_pdl=starts_early())
        return out

    def gate(self, x: Tensor, gates: Tensor, function: Function) -> Tensor:
        out = self._empty(*x.shape)
        sizes = {"GATES_WIDTH": gates.shape[1], "WIDTH": x.shape[1], "BLOCK": _BLOCK}
        rows.gate[_blocks(out)](x, gates, out, function, launch_pdl=starts_early(), **sizes)
        return out

    def add(self, x: Tensor, y: Tensor | None, scale: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x, dtype=torch.float32)
        rows.add[_blocks(out)](x, y, scale, out, WIDTH=x.shape[1], BLOCK=_BLOCK, launch_pdl=starts_early())
        return out

    def concat(self, x: Tensor, y: Tensor, num_heads: int = 1) -> Tensor:
        return torch.cat([torch.unflatten(part, 1, (num_heads, -1)) for part in (x, y)], 2).flatten(1)

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        out = self._empty(*residual.shape)
        groups = norm.num_groups
        operands = (residual, update, norm.weight, norm.bias, out, norm.eps, scale, groups)
        rows.norm[(len(out) * groups,)](*operands, launch_pdl=starts_early(), **_whole_row(len(norm.weight) // groups))
        return out

    def topk_router(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Tensor:
        out = logits.new_empty(len(logits), 2 * routing.top_k, dtype=torch.float32)
        operands = (logits, bias, scales, out, logits.shape[1], *routing)
        experts.topk_router[(len(out),)](*operands, num_warps=1, launch_pdl=starts_early())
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

    def rope(self, x: Tensor, head_dim: int, rotation: Rotation | None, batch: Batch, norm: HeadNorm | None) -> None:
        rope.launch(x, head_dim, None, rotation, batch, norm)

    def write_cache(self, kv: Tensor, cache: KVCache, batch: Batch) -> None:
        rope.launch(kv, cache.head_dim, cache, None, batch, None)

    def rope_and_cache(
        self, qkv: Tensor, rotation: Rotation | None, cache: KVCache, batch: Batch, norm: HeadNorm | None = None
    ) -> None:
        rope.launch(qkv, cache.head_dim, cache, rotation, batch, norm)

    def attention(
        self,
        queries: Tensor,
        num_heads: int,
        cache: KVCache,
        batch: Batch,
        kind: Attention,
        extras: AttentionExtras = NO_EXTRAS,
    ) -> Tensor:
        return attention(queries, num_heads, cache, batch, kind, extras, self._processors, self._deterministic)

    def convolve(self, x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch) -> Tensor:
        return states.convolve(x, convolution, cache, batch)

    def recur(self, qkv: Tensor, steps: Tensor, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
        return states.recur(qkv, steps, recurrence, cache, batch)

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        return x if len(x) == len(batch.sample_indices) else x.index_select(0, batch.sample_indices)

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        return sampling.sample(logits, tables, batch)

    def beside_next_pass(self, work: Callable[[], T]) -> Callable[[], T]:
        return work  # a pass returns as soon as it is launched

    def progress(self) -> int:
        return self._ops_run

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        return record_graphs(forward, capacity, self._capture) if self._capture else forward

    def _product(
        self, x: Tensor, matrix: Matrix, activation: Activation | None, groups: experts.Groups | None
    ) -> Tensor:
        x = self.activate(x, activation) if activation else x
        first = matrix.pieces[0].weights
        if len(matrix.pieces) == 1 and isinstance(first, PlainMatrix) and not (self._deterministic or groups):
            return functional.linear(x, *first)
        out = x.new_empty(groups.num_pairs if groups else len(x), matrix.outputs)
        for weights, outputs, members in matrix.pieces:
            own_out = out if len(matrix.pieces) == 1 else out[:, outputs]
            own_groups = groups.only(members) if groups and members is not None else groups
            if isinstance(weights, PlainMatrix):
                matmul.invariant_linear(x, weights, own_out, self._processors, own_groups)
            else:
                quantized.linear(x, weights, own_out, self._processors, self._deterministic, own_groups)
        return out

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


def _blocks(x: Tensor) -> tuple[int, int]:
    return len(x), triton.cdiv(x.shape[1], _BLOCK)


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}
