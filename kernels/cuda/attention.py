"""Paged attention for batches that mix prompt chunks and single tokens.

The cache is [block, keys or values, head, slot, dim]. For one key head, a sequence's query i is that
of token i // GROUP and of head i % GROUP in the group, so a tile reads each key once for all of them.
Key tiles sit at absolute positions and a masked key adds exactly zero, so with one tile shape and no
split a query's result does not depend on the batch.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.configs.limits import BLOCK_SIZE
from continuo.kernels.ops import Batch, KVCache, query_heads

_MAX_SPLITS = 32


@triton.jit
def _find_sequence(
    query_starts: tl.tensor, num_sequences: int, tile: int, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Sequence s has the tiles from query_starts[s] * GROUP // BLOCK_M + s on, which leaves room for a ragged one."""
    low = tl.zeros((), tl.int32)
    high = low + num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(query_starts + middle) * GROUP // BLOCK_M + middle <= tile
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    return low


@triton.jit(do_not_specialize=["num_sequences", "num_splits"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    query_starts: tl.tensor,
    block_tables: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    block_tables_stride: int,
    num_sequences: int,
    num_splits: int,
    scale_log2: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    SPLITS_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence = _find_sequence(query_starts, num_sequences, tile, GROUP, BLOCK_M)
    first_token = tl.load(query_starts + sequence)
    num_queries = (tl.load(query_starts + sequence + 1) - first_token) * GROUP
    first_query = (tile - first_token * GROUP // BLOCK_M - sequence) * BLOCK_M
    if first_query >= num_queries:
        return
    row = tl.load(token_rows + first_token).to(tl.int64)
    first_position = tl.load(positions + first_token)
    length = first_position + (tl.minimum(first_query + BLOCK_M, num_queries) - 1) // GROUP + 1
    length = tl.where(row < 0, 0, length)  # padding sees no key, and its output is zero

    queries = first_query + tl.arange(0, BLOCK_M)
    tokens = (first_token + queries // GROUP).to(tl.int64)
    heads = kv_head * GROUP + queries % GROUP
    last_visible = first_position + queries // GROUP
    dims = tl.arange(0, BLOCK_D)
    inside = (queries < num_queries)[:, None] & (dims < DIM)[None, :]
    q = tl.load(
        qkv + ((tokens * (GROUP + 2) * KV_HEADS + heads) * DIM)[:, None] + dims[None, :], mask=inside, other=0.0
    )

    share = tl.cdiv(tl.cdiv(length, BLOCK_N), num_splits) * BLOCK_N
    end = tl.minimum(length, (split + 1) * share)
    maxima = tl.full((BLOCK_M,), -1e30, tl.float32)  # finite, so that a row with no key yet makes no NaN
    totals = tl.zeros((BLOCK_M,), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(split * share, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        blocks = tl.load(block_tables + row * block_tables_stride + keys // PAGE, mask=keys < end, other=0)
        slots = ((blocks.to(tl.int64) * 2 * KV_HEADS + kv_head) * PAGE + keys % PAGE) * DIM
        stored = (keys < end)[:, None] & (dims < DIM)[None, :]
        k = tl.load(cache + slots[:, None] + dims[None, :], mask=stored, other=0.0)
        v = tl.load(cache + KV_HEADS * PAGE * DIM + slots[:, None] + dims[None, :], mask=stored, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        scores = tl.where(keys[None, :] <= last_visible[:, None], scores, float("-inf"))
        raised = tl.maximum(maxima, tl.max(scores, axis=1))
        shrink = tl.exp2(maxima - raised)
        weights = tl.exp2(scores - raised[:, None])
        totals = totals * shrink + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        maxima = raised

    totals = tl.maximum(totals, 1e-30)
    places = (tokens * GROUP * KV_HEADS + heads) * num_splits + split
    result = (sums / totals[:, None]).to(out.dtype.element_ty)
    tl.store(out + places[:, None] * DIM + dims[None, :], result, mask=inside)
    if SPLITS_KEYS:
        tl.store(log_totals + places, maxima + tl.log2(totals), mask=queries < num_queries)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    partials: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    num_splits: int,
    DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    splits, dims = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    places = query * num_splits + splits
    logs = tl.load(log_totals + places, mask=splits < num_splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (splits < num_splits)[:, None] & (dims < DIM)[None, :]
    parts = tl.load(partials + places[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
    merged = tl.sum(parts * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + query * DIM + dims, merged.to(out.dtype.element_ty), mask=dims < DIM)


@dataclass(frozen=True)
class AttentionLauncher:
    processors: int
    deterministic: bool

    def __call__(self, qkv: Tensor, cache: KVCache, batch: Batch, scale: float) -> Tensor:
        tokens, sequences, _ = batch.sizes
        heads, kv_heads, dim = query_heads(qkv, cache), cache.num_kv_heads, cache.head_dim
        group, block_d = heads // kv_heads, max(16, triton.next_power_of_2(dim))
        # Another tile height means other instructions and another order of sums.
        decoding = tokens == sequences and not self.deterministic
        block_m = 16 if decoding else 64
        # A few sequences cannot occupy every processor, or use the memory's bandwidth, unless their keys are split.
        splits = min(_MAX_SPLITS, triton.cdiv(4 * self.processors, sequences * kv_heads)) if decoding else 1
        out = qkv.new_empty(tokens, heads * dim)
        partials = log_totals = out
        if splits > 1:
            partials = qkv.new_empty(tokens * heads * splits, dim, dtype=torch.float32)
            log_totals = qkv.new_empty(tokens * heads * splits, dtype=torch.float32)
        row_bytes = block_d * qkv.element_size()
        attend[tokens * group // block_m + sequences, kv_heads, splits](
            *(qkv, cache.data, batch.token_rows, batch.positions, batch.query_starts, batch.block_tables),
            *(partials, log_totals, batch.block_tables.stride(0), sequences, splits, scale * math.log2(math.e)),
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PAGE=BLOCK_SIZE,
            SPLITS_KEYS=splits > 1,
            BLOCK_M=block_m,
            BLOCK_N=max(16, min(64, 16384 // row_bytes)),
            BLOCK_D=block_d,
            num_warps=4,
            num_stages=3 if row_bytes <= 512 else 1,
        )
        if splits > 1:
            merge_splits[(tokens * heads,)](
                partials, log_totals, out, splits, DIM=dim, BLOCK_S=_MAX_SPLITS, BLOCK_D=block_d
            )
        return out
