"""Tensor parallelism. Each rank holds a shard of every matrix's outputs, and the ranks all-gather their results.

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

    def num_kv_heads(self, model_config: ModelConfig) -> int:
        """Returns the KV heads on each rank. With more ranks than KV heads, several ranks hold the same one."""
        return self.shard_size(model_config.num_kv_heads)

    def qkv_rows(self, model_config: ModelConfig, order: Tensor | None) -> Tensor | None:
        """Returns this rank's rows of the fused QKV matrix. `order` rearranges the rows inside each head."""
        if self.size == 1:
            return order
        heads = model_config.num_heads
        kv_heads = model_config.num_kv_heads
        if order is None:
            order = torch.arange((heads + 2 * kv_heads) * model_config.head_dim)
        queries = self.shard_start(heads, self.rank) + torch.arange(self.shard_size(heads))
        keys = heads + self.rank * kv_heads // self.size + torch.arange(self.num_kv_heads(model_config))
        values = keys + kv_heads
        return order.view(-1, model_config.head_dim)[torch.cat([queries, keys, values])].flatten()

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


def select_rows(tensor: Tensor, rows: Tensor | None) -> Tensor:
    """Returns these rows of a matrix, or of each matrix in a stack. Of a mapped file, only their pages are read."""
    return tensor if rows is None else tensor.index_select(-2, rows.to(tensor.device))
