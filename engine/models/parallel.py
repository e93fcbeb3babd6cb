"""Tensor parallelism. Each rank holds a shard of every matrix's outputs, and the ranks all-gather their results.

No sum is divided between ranks, so each has the same terms in the same order as on one rank.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from continuo.kernels.ops import Batch, Ops


@dataclass(frozen=True)
class TensorParallel:
    """One rank's place in a tensor-parallel group."""

    rank: int = 0
    size: int = 1
    collective: Callable[[Tensor], Tensor] = lambda x: x[None]  # stacks every rank's tensor, as [size, ...]

    def shard_size(self, total: int) -> int:
        return -(-total // self.size)

    def shard_start(self, total: int, rank: int) -> int:
        """Returns a rank's first row. All shards have one size, so the last ones overlap if `total` does not divide."""
        return min(rank * self.shard_size(total), total - self.shard_size(total))

    def rows(self, total: int, groups: int = 1) -> Tensor | None:
        """Returns this rank's rows of a matrix that has `groups` runs of `total` rows. None stands for all rows."""
        if self.size == 1:
            return None
        shard = self.shard_start(total, self.rank) + torch.arange(self.shard_size(total))
        return (total * torch.arange(groups)[:, None] + shard).flatten()

    def heads(self, total: int) -> Tensor:
        """Returns this rank's heads. With more ranks than heads, several ranks hold the same one."""
        return self.rank * total // self.size + torch.arange(self.shard_size(total))

    def keep_heads(self, ops: Ops[Any], x: Tensor, total: int) -> Tensor:
        """Returns this rank's `heads(total)` of rows that have them all."""
        if self.size == 1:
            return x
        head_dim = x.shape[1] // total
        start = self.rank * total // self.size * head_dim
        width = self.shard_size(total) * head_dim
        return ops.on_host(x, width, lambda whole, out: out.copy_(whole.narrow(1, start, width)))

    def all_gather(self, ops: Ops[Any], x: Tensor, total: int, groups: int = 1) -> Tensor:
        """Returns the full-width result of a matrix that was sharded with `rows(total, groups)`."""
        if self.size == 1:
            return x

        def gather(local: Tensor, out: Tensor) -> None:
            shards = self.collective(local).view(self.size, len(local) * groups, -1)
            whole = out.view(-1, total)
            if total % self.size == 0:
                whole.view(len(whole), self.size, -1).copy_(shards.transpose(0, 1))
                return
            for rank, shard in enumerate(shards):
                whole.narrow(1, self.shard_start(total, rank), self.shard_size(total)).copy_(shard)

        return ops.on_host(x, groups * total, gather)

    def embed(self, ops: Ops[Any], table: Any, batch: Batch, vocab_size: int, scale: float = 1.0) -> Tensor:
        """Looks up the batch's tokens in an embedding table that is sharded by token id.

        Every rank looks up the nearest id that it holds. The result from the rank that holds the real id is kept.
        """
        if self.size == 1:
            return ops.embed(table, batch, scale)
        shard_size = self.shard_size(vocab_size)
        token_indices = torch.arange(len(batch.positions), device=ops.device)
        ids = torch.zeros_like(batch.positions)
        local_ids = torch.zeros_like(batch.positions)

        def find_ids(positions: Tensor, _: Tensor) -> None:
            count = len(positions)
            ids[:count] = batch.token_ids[batch.token_rows[:count], positions].clamp(0, vocab_size - 1)  # for padding
            local_ids[:count] = (ids[:count] - self.shard_start(vocab_size, self.rank)).clamp(0, shard_size - 1)

        def keep_holders_rows(local: Tensor, out: Tensor) -> None:
            count = len(local)
            out.copy_(self.collective(local)[ids[:count] // shard_size, token_indices[:count]])

        ops.on_host(batch.positions, 1, find_ids)
        local_batch = Batch(
            token_rows=torch.zeros_like(ids),
            positions=token_indices.int(),
            query_starts=batch.query_starts,
            sample_indices=batch.sample_indices,
            token_ids=local_ids[None],
            block_tables=batch.block_tables,
        )
        embedded = ops.embed(table, local_batch, scale)
        return ops.on_host(embedded, embedded.shape[1], keep_holders_rows)


NO_TP = TensorParallel()


def rows_of_heads(heads: Tensor, stride: int, columns: Tensor | int, start: int = 0) -> Tensor:
    """Returns the rows of a matrix that make these heads, which lie `stride` apart from row `start`.

    `columns` has each head's rows in the order wanted, or is how many of its first are wanted.
    """
    within = torch.arange(columns) if isinstance(columns, int) else columns
    return (start + heads[:, None] * stride + within).flatten()


def select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """Returns these rows of a matrix, or of each matrix in a stack. Of a mapped file, only their pages are read."""
    return tensor if rows is None else tensor.index_select(-2, rows.to(tensor.device))
