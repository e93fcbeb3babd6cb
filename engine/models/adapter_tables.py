"""The embeddings and heads that adapters bring with them. Only what differs from the base model's is kept."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from continuo.engine.models.layers.lora import LoRAAdapter, Table
from continuo.engine.models.weights import select_rows
from continuo.kernels.ops import Batch, Ops


class AdapterEmbeddings:
    """The rows of the embedding that adapters change. Every rank has them all."""

    def __init__(self, ops: Ops[Any], changes: Sequence[tuple[Tensor, Tensor]], vocab_size: int) -> None:
        """`changes` has each adapter's token ids, and their rows."""
        self._ops = ops
        places = torch.full((1 + len(changes), vocab_size), -1, dtype=torch.int32)
        used = 0
        for number, (ids, _) in enumerate(changes, 1):
            places[number, ids.cpu()] = torch.arange(used, used + len(ids), dtype=torch.int32)
            used += len(ids)
        self._places = places.to(ops.device)  # by an adapter's number and a token's id: its row, or -1
        self._rows = torch.cat([rows for _, rows in changes]).to(ops.device)

    def apply(self, embedded: Tensor, batch: Batch, adapters: Tensor, scale: float) -> Tensor:
        """Replaces the base model's row wherever a token's adapter has another."""

        def replace(base: Tensor, out: Tensor) -> None:
            count = len(base)
            ids = batch.token_ids[batch.token_rows[:count], batch.positions[:count]]
            ids = ids.clamp(0, self._places.shape[1] - 1)  # for padding
            places = self._places[_numbers(adapters[:count]), ids]
            out.copy_(torch.where(places[:, None] >= 0, self._rows[places].float() * scale, base))

        return self._ops.on_host(embedded, embedded.shape[1], replace)


class AdapterHeads:
    """Whole heads, as a stack of their own. A step reads one only if a request of its adapter is being sampled."""

    def __init__(self, ops: Ops[Any], base: Table, heads: Sequence[Table | None], rows: Tensor | None) -> None:
        """`heads` has None for each adapter that the base model's serves. `rows` are this rank's."""
        self._ops = ops
        kept = [head for head in heads if head is not None]
        # `mix` runs two products, so the first passes its input on.
        identity = torch.eye(base.weight.shape[1], dtype=base.weight.dtype)
        matrices = [[select_rows(head.weight, rows)] for head in kept]
        self._stacks = ops.pack_stack([[identity]] * len(kept)), ops.pack_stack(matrices)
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

        def choose(given: Tensor, out: Tensor) -> None:
            out.copy_(self._choices[_numbers(given)])

        choices = ops.on_host(adapters, 2, choose)

        def clear_replaced(logits: Tensor, out: Tensor) -> None:
            indices, is_replaced = choices[: len(logits), 0].long(), choices[: len(logits), 1:] > 0
            out.copy_(torch.where(is_replaced, 0 if self._biases is None else self._biases[indices], logits))

        base_logits = ops.linear(x, base_head)
        return ops.grouped_mlp(
            x, choices, self._stacks, into=ops.on_host(base_logits, base_logits.shape[1], clear_replaced)
        )


def take_tables(
    ops: Ops[Any],
    adapters: Sequence[LoRAAdapter],
    embedding: Table,
    head: Table | None,
    is_tied: bool,
    rows: Tensor | None,
) -> tuple[AdapterEmbeddings | None, AdapterHeads | None]:
    """Takes what the adapters have for both tables. `rows` are this rank's, of the head."""
    changes, heads = [], []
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


def _numbers(choices: Tensor) -> Tensor:
    """Turns choices for `mix` into adapters' numbers, where 0 is none."""
    return ((choices[:, 0] + 1) * choices[:, 1]).long()
