"""Paged attention for batches that mix prompt chunks and single tokens.

The cache is [block, keys or values, head, slot, dim]. For one key head, a sequence's query i is that
of token i // GROUP and of head i % GROUP in the group, so a tile reads each key once for all of them.
Key tiles sit at absolute positions and a masked key adds exactly zero, so with one tile shape
a query's result does not depend on the batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import Attention
from continuo.kernels.cuda.launch import Tile, starts_early, wait_for_inputs
from continuo.kernels.cuda.rows import capped
from continuo.kernels.ops import Batch, KVCache, query_heads

_PROGRAMS_PER_PROCESSOR = 2  # one loads while the other computes; more only make more pieces to merge


@triton.jit
def _over_keys(
    q: tl.tensor,
    last_visible: tl.tensor,
    head_cache: tl.tensor,
    block_table: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    scale_log2: float,
    WINDOW: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns attention over the keys from `begin` to `end`, and log2 of each query's total weight."""
    dims = tl.arange(0, q.shape[1])
    maxima = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, so that a row with no key yet makes no NaN
    totals = tl.zeros((q.shape[0],), tl.float32)
    sums = tl.zeros(q.shape, tl.float32)
    # Blocks are looked up a tile ahead, or the look-up would use up the stages that keep keys and values in flight.
    first_keys = begin + tl.arange(0, BLOCK_N)
    coming = tl.load(block_table + first_keys // PAGE, mask=first_keys < end, other=0)
    for start in range(begin, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        blocks = coming
        coming = tl.load(block_table + (keys + BLOCK_N) // PAGE, mask=keys + BLOCK_N < end, other=0)
        slots = head_cache + (blocks.to(tl.int64) * 2 * KV_HEADS * PAGE + keys % PAGE) * DIM
        stored = (keys < end)[:, None] & (dims < DIM)[None, :]
        k = tl.load(slots[:, None] + dims[None, :], mask=stored, other=0.0)
        v = tl.load(slots[:, None] + KV_HEADS * PAGE * DIM + dims[None, :], mask=stored, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale_log2
        if CAP_LOG2 > 0:
            scores = capped(scores, CAP_LOG2)
        visible = keys[None, :] <= last_visible
        if WINDOW:
            visible &= keys[None, :] > last_visible - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        raised = tl.maximum(maxima, tl.max(scores, axis=1))
        shrink = tl.exp2(maxima - raised)
        weights = tl.exp2(scores - raised[:, None])
        totals = totals * shrink + tl.sum(weights, axis=1)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        maxima = raised
    totals = tl.maximum(totals, 1e-30)
    return sums / totals[:, None], maxima + tl.log2(totals)


@triton.jit
def _first_key(position: tl.tensor, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns the first key of the tile where a query's window begins."""
    return tl.maximum(position + 1 - WINDOW, 0) // BLOCK_N * BLOCK_N if WINDOW else tl.zeros_like(position)


@triton.jit
def _find_sequence(
    query_starts: tl.tensor, num_sequences: int, tile: int, GROUP: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Returns a tile's sequence. Sequence s begins at tile query_starts[s] * GROUP // BLOCK_M + s."""
    begun = tl.zeros((), tl.int32)
    for first in range(0, num_sequences, 256):
        sequences = first + tl.arange(0, 256)
        starts = tl.load(query_starts + sequences, mask=sequences < num_sequences, other=0)
        begun += tl.sum(((starts * GROUP // BLOCK_M + sequences <= tile) & (sequences < num_sequences)).to(tl.int32))
    return begun - 1


@triton.jit(do_not_specialize=["num_sequences"])
def attend(
    qkv: tl.tensor,
    cache: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    out: tl.tensor,
    block_tables_stride: int,
    num_sequences: int,
    scale_log2: float,
    query_starts: tl.tensor,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Attends with one tile of queries in each program, over all of its keys."""
    tile = tl.program_id(0) // KV_HEADS
    kv_head = tl.program_id(0) % KV_HEADS
    sequence = _find_sequence(query_starts, num_sequences, tile, GROUP, BLOCK_M)
    first_token = tl.load(query_starts + sequence)
    num_queries = (tl.load(query_starts + sequence + 1) - first_token) * GROUP
    first_query = (tile - first_token * GROUP // BLOCK_M - sequence) * BLOCK_M
    row = tl.load(token_rows + first_token).to(tl.int64)
    first_position = tl.load(positions + first_token)
    wait_for_inputs()
    if first_query >= num_queries:
        return
    end_query = tl.minimum(first_query + BLOCK_M, num_queries) if CAUSAL else num_queries
    length = first_position + (end_query - 1) // GROUP + 1
    length = tl.where(row < 0, 0, length)  # padding sees no key, and its output is zero

    queries = first_query + tl.arange(0, BLOCK_M)[:, None]
    tokens = (first_token + queries // GROUP).to(tl.int64)
    heads = kv_head * GROUP + queries % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    inside = (queries < num_queries) & (dims < DIM)
    q = tl.load(qkv + (tokens * (GROUP + 2) * KV_HEADS + heads) * DIM + dims, mask=inside, other=0.0)
    head_cache = cache + kv_head * PAGE * DIM
    block_table = block_tables + row * block_tables_stride
    last_visible = first_position + queries // GROUP if CAUSAL else length - 1
    begin = _first_key(first_position + first_query // GROUP, WINDOW, BLOCK_N)
    result, _ = _over_keys(
        q,
        last_visible,
        head_cache,
        block_table,
        begin,
        length,
        scale_log2,
        WINDOW,
        CAP_LOG2,
        KV_HEADS,
        DIM,
        PAGE,
        BLOCK_N,
    )
    tl.store(out + (tokens * GROUP * KV_HEADS + heads) * DIM + dims, result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _length_and_tiles(
    rows: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each sequence's length and number of tiles. Padding has a tile too, so that its zeros are written."""
    length = tl.where(rows < 0, 0, positions + 1)
    return length, tl.maximum(tl.cdiv(length - _first_key(length - 1, WINDOW, BLOCK_N), BLOCK_N), 1)


@triton.jit(do_not_specialize=["num_sequences"])
def attend_in_shares(
    qkv: tl.tensor,
    cache: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    out: tl.tensor,
    block_tables_stride: int,
    num_sequences: int,
    scale_log2: float,
    pieces: tl.tensor,
    log_totals: tl.tensor,
    cuts: tl.tensor,
    WINDOW: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    """Attends with one token a sequence. All key tiles are cut into equal shares, however ragged the lengths are.

    A share may begin inside a sequence, whose piece is number 2 * share, and may end inside one that it began, whose
    piece is number 2 * share + 1. `cuts` holds that sequence and how many pieces it has, or 0.
    """
    kv_head = tl.program_id(0)
    share = tl.program_id(1)
    sequences = tl.arange(0, BLOCK_S)
    real = sequences < num_sequences
    _, tiles = _length_and_tiles(
        tl.load(token_rows + sequences, mask=real), tl.load(positions + sequences, mask=real), WINDOW, BLOCK_N
    )
    tiles = tl.where(real, tiles, 0)
    total = tl.sum(tiles)
    size = tl.cdiv(total, tl.num_programs(1))
    begin = share * size
    end = tl.minimum(total, (share + 1) * size)
    earlier = tl.cumsum(tiles) <= begin
    sequence = tl.sum(earlier.to(tl.int32))
    first = tl.sum(tl.where(earlier, tiles, 0))

    members = tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    heads = kv_head * GROUP + members
    inside = (members < GROUP)[:, None] & (dims < DIM)
    places = heads[:, None] * DIM + dims
    num_pieces = tl.zeros((), tl.int32)
    wait_for_inputs()
    while first < end:
        row = tl.load(token_rows + sequence).to(tl.int64)
        length, count = _length_and_tiles(row, tl.load(positions + sequence), WINDOW, BLOCK_N)
        q = tl.load(qkv + sequence * (GROUP + 2) * KV_HEADS * DIM + places, mask=inside, other=0.0)
        head_cache = cache + kv_head * PAGE * DIM
        block_table = block_tables + row * block_tables_stride
        skipped = _first_key(length - 1, WINDOW, BLOCK_N)
        low = skipped + tl.maximum(begin - first, 0) * BLOCK_N
        high = tl.minimum(length, skipped + (end - first) * BLOCK_N)
        result, logs = _over_keys(
            q,
            length - 1,
            head_cache,
            block_table,
            low,
            high,
            scale_log2,
            WINDOW,
            CAP_LOG2,
            KV_HEADS,
            DIM,
            PAGE,
            BLOCK_N,
        )
        if (first >= begin) & (first + count <= end):
            tl.store(out + sequence * GROUP * KV_HEADS * DIM + places, result.to(out.dtype.element_ty), mask=inside)
        else:
            piece = (2 * share + (first >= begin).to(tl.int32)) * GROUP * KV_HEADS
            tl.store(pieces + piece * DIM + places, result, mask=inside)
            tl.store(log_totals + piece + heads, logs, mask=members < GROUP)
            num_pieces = tl.where(first >= begin, tl.cdiv(first + count - begin, size), 0)
        sequence += 1
        first += count
    tl.store(cuts + 2 * share, sequence - 1, mask=kv_head == 0)
    tl.store(cuts + 2 * share + 1, num_pieces, mask=kv_head == 0)


@triton.jit
def merge_pieces(
    pieces: tl.tensor,
    log_totals: tl.tensor,
    cuts: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    share = tl.program_id(1)
    wait_for_inputs()
    sequence = tl.load(cuts + 2 * share)
    num_pieces = tl.load(cuts + 2 * share + 1)
    dims = tl.arange(0, BLOCK_D)
    maximum = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    sums = tl.zeros((BLOCK_D,), tl.float32)
    for start in range(0, num_pieces, BLOCK_P):
        piece_ids = start + tl.arange(0, BLOCK_P)
        places = (2 * (share + piece_ids) + (piece_ids == 0).to(tl.int32)) * HEADS + head
        logs = tl.load(log_totals + places, mask=piece_ids < num_pieces, other=float("-inf"))
        inside = (piece_ids < num_pieces)[:, None] & (dims < DIM)[None, :]
        values = tl.load(pieces + places[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
        raised = tl.maximum(maximum, tl.max(logs))
        shrink = tl.exp2(maximum - raised)
        weights = tl.exp2(logs - raised)
        total = total * shrink + tl.sum(weights)
        sums = sums * shrink + tl.sum(values * weights[:, None], axis=0)
        maximum = raised
    if num_pieces > 0:
        tl.store(out + (sequence * HEADS + head) * DIM + dims, (sums / total).to(out.dtype.element_ty), mask=dims < DIM)


def _tile(queries: int, row_bytes: int) -> Tile:
    return Tile(queries, max(16, min(64, 16384 // row_bytes)), warps=4, stages=3 if row_bytes <= 512 else 1)


def attention(
    qkv: Tensor, cache: KVCache, batch: Batch, kind: Attention, processors: int, deterministic: bool
) -> Tensor:
    tokens, sequences, _ = batch.sizes
    heads = query_heads(qkv, cache)
    kv_heads = cache.num_kv_heads
    dim = cache.head_dim
    group = heads // kv_heads
    block_d = max(16, triton.next_power_of_2(dim))
    out = qkv.new_empty(tokens, heads * dim)
    row_bytes = block_d * qkv.element_size()
    tensors = (qkv, cache.data, batch.token_rows, batch.positions, batch.block_tables, out)
    operands = (*tensors, batch.block_tables.stride(0), sequences, kind.scale * math.log2(math.e))
    sizes = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "PAGE": BLOCK_SIZE, "BLOCK_D": block_d}
    options = sizes | {"WINDOW": kind.window, "CAP_LOG2": kind.cap * math.log2(math.e)}
    if deterministic or tokens > sequences:
        tile = _tile(64, row_bytes)
        programs = (tokens * group // tile.rows + sequences) * kv_heads
        attend[(programs,)](*operands, batch.query_starts, CAUSAL=kind.is_causal, **options, **tile.options)
        return out
    tile = _tile(max(16, triton.next_power_of_2(group)), row_bytes)
    shares = max(1, _PROGRAMS_PER_PROCESSOR * processors // kv_heads)
    pieces = qkv.new_empty(2 * shares * heads, dim, dtype=torch.float32)
    scratch = (pieces, pieces.new_empty(len(pieces)), qkv.new_empty(shares, 2, dtype=torch.int32))
    block_s = max(512, triton.next_power_of_2(sequences))
    attend_in_shares[kv_heads, shares](*operands, *scratch, **options, BLOCK_S=block_s, **tile.options)
    merge_pieces[heads, shares](
        *scratch, out, HEADS=heads, DIM=dim, BLOCK_P=16, BLOCK_D=block_d, num_warps=1, launch_pdl=starts_early()
    )
    return out
