"""Tensor parallelism. Each rank holds a share of every matrix's outputs, and the ranks join their results.

No sum is divided between ranks, so each has the same terms in the same order as on one rank.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.kernels.ops import Batch, Ops


@dataclass(frozen=True)
class TensorParallel:
    rank: int = 0
    size: int = 1
    all_gather: Callable[[Tensor], Tensor] = lambda x: x[None]  # [size, ...]

    def share(self, total: int) -> int:
        return -(-total // self.size)

    def start(self, total: int, rank: int) -> int:
        """Shares are all the same size, so where they do not come out even, the last ones overlap."""
        return min(rank * self.share(total), total - self.share(total))

    def rows(self, total: int, groups: int = 1) -> Tensor | None:
        """This rank's, of each of `groups` runs of `total`. None is all of them."""
        if self.size == 1:
            return None
        own = self.start(total, self.rank) + torch.arange(self.share(total))
        return (total * torch.arange(groups)[:, None] + own).flatten()

    def num_kv_heads(self, shape: ModelConfig) -> int:
        """With more ranks than there are, several hold the same one."""
        return self.share(shape.num_kv_heads)

    def qkv_rows(self, shape: ModelConfig, order: Tensor | None) -> Tensor | None:
        """`order` rearranges the outputs inside each head."""
        if self.size == 1:
            return order
        heads, kv_heads = shape.num_heads, shape.num_kv_heads
        order = torch.arange((heads + 2 * kv_heads) * shape.head_dim) if order is None else order
        queries = self.start(heads, self.rank) + torch.arange(self.share(heads))
        keys = heads + self.rank * kv_heads // self.size + torch.arange(self.num_kv_heads(shape))
        return order.view(-1, shape.head_dim)[torch.cat([queries, keys, keys + kv_heads])].flatten()

    def join(self, ops: Ops[Any], x: Tensor, total: int, groups: int = 1) -> Tensor:
        """The inverse of `rows`, for each row of results."""
        if self.size == 1:
            return x

        def gather(own: Tensor, out: Tensor) -> None:
            parts, whole = self.all_gather(own).view(self.size, len(own) * groups, -1), out.view(-1, total)
            if total % self.size == 0:
                whole.view(len(whole), self.size, -1).copy_(parts.transpose(0, 1))
                return
            for rank, part in enumerate(parts):
                whole.narrow(1, self.start(total, rank), self.share(total)).copy_(part)

        return ops.on_host(x, groups * total, gather)

    def embed(self, ops: Ops[Any], table: Any, batch: Batch, vocab_size: int, scale: float = 1.0) -> Tensor:
        """Every rank looks up the nearest token that it has, and the row of the token's owner is kept."""
        if self.size == 1:
            return ops.embed(table, batch, scale)
        share, counting = self.share(vocab_size), torch.arange(len(batch.positions), device=ops.device)
        ids, nearest = torch.zeros_like(batch.positions), torch.zeros_like(batch.positions)

        def look_up(positions: Tensor, _: Tensor) -> None:
            count = len(positions)
            ids[:count] = batch.token_ids[batch.token_rows[:count], positions].clamp(0, vocab_size - 1)  # for padding
            nearest[:count] = (ids[:count] - self.start(vocab_size, self.rank)).clamp(0, share - 1)

        def choose(own: Tensor, out: Tensor) -> None:
            out.copy_(self.all_gather(own)[ids[: len(own)] // share, counting[: len(own)]])

        ops.on_host(batch.positions, 1, look_up)
        tables = (nearest[None], batch.block_tables)
        own = Batch(torch.zeros_like(ids), counting.int(), batch.query_starts, batch.sample_indices, *tables)
        found = ops.embed(table, own, scale)
        return ops.on_host(found, found.shape[1], choose)


NO_TP = TensorParallel()
