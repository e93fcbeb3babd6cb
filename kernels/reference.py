"""The ops in plain torch: the definition that the fast kernels are tested against.

torch picks its summation order by shape, so these results are close across batches, not identical.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import Activation, Attention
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
from continuo.kernels.quantize import Weight, as_floats, quantize
from continuo.kernels.reference_sampling import sample_rows
from continuo.kernels.sampling import SamplingTables


def rounded_like_the_cache(vectors: Tensor) -> Tensor:
    """Rounds to float16, after a power of two has brought each vector's largest element to between 2**14 and 2**15."""
    _, exponents = vectors.abs().amax(-1, keepdim=True).frexp()
    scales = torch.exp2((exponents - 15).clamp(min=-126).double()).float()
    return (vectors / scales).half().float() * scales


class ReferenceOps:
    name = "reference"
    dtype = torch.float32

    def __init__(self, cache_dtype: torch.dtype) -> None:
        self.device = torch.device("cpu")
        self._cache_dtype = cache_dtype
        self._layers_run = 0

    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, bits: int | None = None) -> PlainMatrix:
        weight = torch.cat(list(map(as_floats, parts))).float()
        if bits and isinstance(parts[0], Tensor):
            weight = quantize(weight, bits).restored(weight.shape[1])
        return PlainMatrix(weight, None if bias is None else self.pack_vector(bias))

    def pack_group(self, members: Sequence[Sequence[Weight]], bits: int | None = None) -> MatrixGroup[PlainMatrix]:
        return MatrixGroup(tuple(self.pack_matrix(parts, bits=bits) for parts in members), len(members))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        data = torch.empty(num_blocks, BLOCK_SIZE, 2, num_kv_heads, head_dim, dtype=torch.float32)
        return KVCache(data, num_kv_heads, head_dim)

    def embed(self, table: PlainMatrix, batch: Batch, scale: float = 1.0) -> Tensor:
        return table.weight[batch.token_ids[batch.token_rows, batch.positions]] * scale

    def gather_rows(self, table: Tensor, indices: Tensor, into: Tensor | None = None) -> Tensor:
        out = table.new_zeros(len(indices), table.shape[1]) if into is None else into
        out[indices >= 0] = table[indices[indices >= 0]]
        return out

    def linear(self, x: Tensor, matrix: PlainMatrix, activation: Activation | None = None) -> Tensor:
        return functional.linear(self.activate(x, activation) if activation else x, *matrix)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        gate, up = x.chunk(2, dim=1) if activation.is_gated else (x, 1)
        if activation.function == "silu":
            return functional.silu(gate) * up
        return functional.gelu(gate, approximate="tanh" if activation.function == "gelu_tanh" else "none") * up

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        if update is not None:
            residual += scale * update
        if norm.bias is None:
            return functional.rms_norm(residual, norm.weight.shape, norm.weight, norm.eps)
        return functional.layer_norm(residual, norm.weight.shape, norm.weight, norm.bias, norm.eps)

    def topk_router(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        ranked = logits.softmax(1).sort(dim=1, descending=True, stable=True)
        shares = ranked.values[:, :count]
        experts = ranked.indices[:, :count]
        if renormalizes:
            shares = shares / shares.sum(1, keepdim=True)
        return torch.stack([experts.float(), shares], 2).flatten(1)

    def grouped_mlp(
        self,
        x: Tensor,
        choices: Tensor,
        matrices: tuple[MatrixGroup[PlainMatrix], MatrixGroup[PlainMatrix]],
        activation: Activation | None = None,
        into: Tensor | None = None,
        all_gather: AllGather | None = None,
    ) -> Tensor:
        first, second = matrices
        chosen = choices[:, ::2]
        weights = choices[:, 1::2]
        out = x.new_zeros(len(x), len(second.matrices[0].weight)) if into is None else into
        pairs = [torch.where((chosen == index) & (weights != 0)) for index in range(first.size)]
        hidden = x.new_zeros(*chosen.shape, len(first.matrices[0].weight))
        for (rows, slots), matrix in zip(pairs, first.matrices, strict=True):
            hidden[rows, slots] = self.linear(x[rows], matrix)
        if all_gather:
            hidden = torch.unflatten(all_gather(hidden.flatten(1)), 1, (chosen.shape[1], -1))
        for (rows, slots), matrix in zip(pairs, second.matrices, strict=True):
            out[rows] += weights[rows, slots, None] * self.linear(hidden[rows, slots], matrix, activation)
        return out

    def on_host(self, x: Tensor, width: int, work: HostWork) -> Tensor:
        return run_at_once(x, width, work)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return x.div_(cap).tanh_().mul_(cap)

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
        heads = qkv.view(len(qkv), -1, cache.head_dim)
        cos, sin = rope[rope_rows[: len(qkv)], None].chunk(2, dim=2)
        rotated = heads[:, : -cache.num_kv_heads]
        if norm:
            for part, weight in zip(
                rotated.tensor_split([query_heads(qkv, cache)], 1), norm.weights.chunk(2), strict=True
            ):
                part.copy_(functional.rms_norm(part, weight.shape, weight, norm.eps))
        a, b = rotated.chunk(2, dim=2)
        rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2))
        keys_and_values = torch.unflatten(heads[:, query_heads(qkv, cache) :], 1, (2, -1))
        if self._cache_dtype == torch.float16:
            keys_and_values = rounded_like_the_cache(keys_and_values)
        blocks = batch.block_tables[batch.token_rows, batch.positions // BLOCK_SIZE]
        cache.data[blocks, batch.positions % BLOCK_SIZE] = keys_and_values

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, kind: Attention) -> Tensor:
        self._layers_run += 1
        queries = qkv.view(len(qkv), -1, cache.head_dim)[:, : query_heads(qkv, cache)]
        outputs = []
        for start, end in pairwise(batch.query_starts.tolist()):
            positions = batch.positions[start:end]
            length = int(positions[-1]) + 1
            blocks = batch.block_tables[batch.token_rows[start], : blocks_for(length)]
            stored = cache.data[blocks].flatten(0, 1)[:length].float().permute(1, 2, 0, 3)
            keys, values = stored.repeat_interleave(queries.shape[1] // cache.num_kv_heads, 1)
            scores = queries[start:end].transpose(0, 1) @ keys.mT * kind.scale
            if kind.cap:
                self.soft_cap(scores, kind.cap)
            if kind.is_causal:
                behind = positions[:, None] - torch.arange(length)
                scores.masked_fill_((behind < 0) | (behind >= (kind.window or length)), -torch.inf)
            outputs.append((scores.softmax(2) @ values).transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        return x[batch.sample_indices]

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        return sample_rows(logits, tables, batch)

    def progress(self) -> int:
        return self._layers_run

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        return forward
