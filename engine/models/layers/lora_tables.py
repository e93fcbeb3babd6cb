"""The embedding rows and LM heads that LoRA adapters replace. Only what differs from the base model is kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from continuo.engine.models.layers.lora import LoRAAdapter, Table
from continuo.engine.models.parallel import select_rows
from continuo.kernels.ops import Batch, Ops


class AdapterEmbeddings:
    """The rows of the embedding that adapters change. Every rank has them all."""

    def __init__(self, ops: Ops[Any], changes: Sequence[tuple[Tensor, Tensor]], vocab_size: int) -> None:
        """`changes` has, for each adapter, the token ids that it changes and their new rows."""
        self._ops = ops
        row_indices = torch.full((1 + len(changes), vocab_size), -1, dtype=torch.int32)
        num_rows = 0
        for number, (ids, _) in enumerate(changes, 1):
            row_indices[number, ids.cpu()] = torch.arange(num_rows, num_rows + len(ids), dtype=torch.int32)
            num_rows += len(ids)
        self._row_indices = row_indices.to(ops.device)  # [adapter number, token id]: an index into `_rows`, or -1
        self._rows = torch.cat([rows for _, rows in changes]).to(ops.device)

    def apply(self, embedded: Tensor, batch: Batch, adapters: Tensor, scale: float) -> Tensor:
        """Replaces the base model's row wherever a token's adapter has another."""

        def replace(base: Tensor, out: Tensor) -> None:
            count = len(base)
            ids = batch.token_ids[batch.token_rows[:count], batch.positions[:count]]
            ids = ids.clamp(0, self._row_indices.shape[1] - 1)  # for padding
            indices = self._row_indices[_adapter_numbers(adapters[:count]), ids]
            out.copy_(torch.where(indices[:, None] >= 0, self._rows[indices].float() * scale, base))

        return self._ops.on_host(embedded, embedded.shape[1], replace)


class AdapterHeads:
    """The LM heads that adapters replace. A step reads one only if it samples for a request of that adapter."""

    def __init__(self, ops: Ops[Any], base: Table, heads: Sequence[Table | None], rows: Tensor | None) -> None:
        """`heads` has None for each adapter that keeps the base model's head. `rows` are this rank's shard."""
        self._ops = ops
        kept = [head for head in heads if head is not None]
        # `grouped_mlp` runs two products, so the first passes its input on.
        identity = torch.eye(base.weight.shape[1], dtype=base.weight.dtype)
        matrices = [[select_rows(head.weight, rows)] for head in kept]
        self._matrices = (ops.pack_group([[identity]] * len(kept)), ops.pack_group(matrices))
        has_head = torch.tensor([False, *(head is not None for head in heads)])
        indices = (has_head.cumsum(0) - 1).clamp(min=0)
        self._choices = torch.stack([indices, has_head], 1).to(ops.device, torch.float32)  # by an adapter's number
        self._biases = None
        if base.bias is not None:
            biases = torch.stack([head.bias for head in kept if head.bias is not None], 1)
            self._biases = select_rows(biases, rows).T.to(ops.device, ops.dtype)

    def linear(self, x: Tensor, base_head: Any, adapters: Tensor) -> Tensor:
        """Multiplies each row by its adapter's head, or else by the base model's."""
        ops = self._ops

        def choose(adapter_choices: Tensor, out: Tensor) -> None:
            out.copy_(self._choices[_adapter_numbers(adapter_choices)])

        choices = ops.on_host(adapters, 2, choose)

        def clear_replaced(logits: Tensor, out: Tensor) -> None:
            indices = choices[: len(logits), 0].long()
            is_replaced = choices[: len(logits), 1:] > 0
            bias = 0 if self._biases is None else self._biases[indices]
            out.copy_(torch.where(is_replaced, bias, logits))

        base_logits = ops.linear(x, base_head)
        cleared = ops.on_host(base_logits, base_logits.shape[1], clear_replaced)
        return ops.grouped_mlp(x, choices, self._matrices, into=cleared)


def take_tables(
    ops: Ops[Any],
    adapters: Sequence[LoRAAdapter],
    embedding: Table,
    head: Table | None,
    is_tied: bool,
    rows: Tensor | None,
) -> tuple[AdapterEmbeddings | None, AdapterHeads | None]:
    """Takes the adapters' tensors for the embedding and the head. `rows` are this rank's shard of the head."""
    changes = []
    heads = []
    for adapter in adapters:
        embedded, adapted_head = adapter.take_tables(embedding, head, is_tied)
        ids = (embedded != embedding.weight).any(1).nonzero()[:, 0]
        changes.append((ids, embedded[ids]))
        heads.append(adapted_head if head and adapted_head and _differ(adapted_head, head) else None)
    changes_rows = any(len(ids) for ids, _ in changes)
    return (
        AdapterEmbeddings(ops, changes, len(embedding.weight)) if changes_rows else None,
        AdapterHeads(ops, head, heads, rows) if head and any(heads) else None,
    )


def _differ(first: Table, second: Table) -> bool:
    if first.bias is not None and second.bias is not None and not torch.equal(first.bias, second.bias):
        return True
    return not torch.equal(first.weight, second.weight)


def _adapter_numbers(choices: Tensor) -> Tensor:
    """Turns choices for `grouped_mlp` into adapters' numbers, where 0 is none."""
    return ((choices[:, 0] + 1) * choices[:, 1]).long()
