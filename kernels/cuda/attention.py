"""Paged attention for batches that mix prompt chunks and single tokens.

kv_cache.py has the cache's layouts. For one key head, a sequence's query i is that
of token i // GROUP and of head i % GROUP in the group, so a tile reads each key once for all of them.
Key tiles sit at absolute positions and a masked key adds exactly zero, so with one tile shape
a query's result does not depend on the batch.

A latent cache has one head, and no values. Its queries are cut into groups that fit a tile, as if each had a key head.
A key's first DIM dimensions are also its value, and TAIL more follow them.

An 8-bit cache's levels are multiplied as they are. Its scales go on the scores and on the values' weights.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.configs.layers import Attention
from continuo.configs.limits import BLOCK_SIZE
from continuo.kernels.cuda.kv_cache import elements_of, load_scales, rounded_addresses, widened
from continuo.kernels.cuda.launch import Tile, starts_early, wait_for_inputs
from continuo.kernels.cuda.rows import capped
from continuo.kernels.ops import AttentionExtras, Batch, KVCache

_PROGRAMS_PER_PROCESSOR = 2  # one loads while the other computes; more only make more pieces to merge
_WIDE_HEAD = 256  # beyond it, a tile has registers for only a few queries' sums
_WIDE_HEAD_QUERIES = 16
_LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _load_queries(
    starts: tl.tensor,
    is_real: tl.tensor,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the queries that begin at a column of addresses, and their tails if they have any."""
    dims = tl.arange(0, BLOCK_D)[None, :]
    q = tl.load(starts + dims, mask=is_real & (dims < DIM), other=0.0)
    tails = q
    if TAIL:
        tail_dims = tl.arange(0, BLOCK_T)[None, :]
        tails = tl.load(starts + DIM + tail_dims, mask=is_real & (tail_dims < TAIL), other=0.0)
    return q, tails


@triton.jit
def _is_stored(keys: tl.tensor, first_needed: tl.tensor, end: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return (keys < end) & (keys >= first_needed) if WINDOW else keys < end


@triton.jit
def _over_keys(
    q: tl.tensor,
    q_tails: tl.tensor,
    query_positions: tl.tensor,
    last_visible: tl.tensor,
    cache: tl.tensor,
    kv_head: tl.tensor,
    block_table: tl.tensor,
    begin: tl.tensor,
    first_needed: tl.tensor,
    end: tl.tensor,
    scale_log2: float,
    sinks: tl.tensor,
    has_sinks: tl.tensor,
    bias: tl.tensor,
    heads: tl.tensor,
    REACH: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns attention over the keys from `begin` to `end`, and log2 of each query's total weight.

    The keys before `first_needed` are not read: no query sees them, and their blocks may have been given away.
    """
    is_rounded: tl.constexpr = cache.dtype.element_ty == tl.int8
    dims = tl.arange(0, q.shape[1])
    maxima = tl.full((q.shape[0],), -1e30, tl.float32)  # finite, so that a row with no key yet makes no NaN
    totals = tl.zeros((q.shape[0],), tl.float32)
    if sinks is not None:
        maxima = tl.where(has_sinks, tl.load(sinks + heads) * _LOG2_E, maxima)
        totals = tl.where(has_sinks, 1.0, totals)
    sums = tl.zeros(q.shape, tl.float32)
    # Blocks are looked up a tile ahead, or the look-up would use up the stages that keep keys and values in flight.
    first_keys = begin + tl.arange(0, BLOCK_N)
    coming = tl.load(block_table + first_keys // PAGE, mask=first_keys < end, other=0)
    for start in range(begin, end, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        blocks = coming.to(tl.int64)
        coming = tl.load(block_table + (keys + BLOCK_N) // PAGE, mask=keys + BLOCK_N < end, other=0)
        if not is_rounded:
            stored_heads = blocks if TAIL else blocks * 2 * KV_HEADS + kv_head
            slots = cache + (stored_heads * PAGE + keys % PAGE) * (DIM + TAIL)
        elif TAIL:
            slots, scales = rounded_addresses(cache, blocks, 0, keys % PAGE, 1, 0, DIM + TAIL, PAGE)
        else:
            slots, scales = rounded_addresses(cache, blocks, kv_head, keys % PAGE, KV_HEADS, KV_HEADS, DIM, PAGE)
        slots = slots[:, None]
        is_stored = _is_stored(keys, first_needed, end, WINDOW)[:, None]
        k = widened(tl.load(slots + dims[None, :], mask=is_stored & (dims < DIM)[None, :], other=0.0), q.dtype)
        if TAIL:
            v = k
            tail_dims = tl.arange(0, q_tails.shape[1])[None, :]
            k_tails = widened(tl.load(slots + DIM + tail_dims, mask=is_stored & (tail_dims < TAIL), other=0.0), q.dtype)
            scores = tl.dot(q_tails, tl.trans(k_tails), input_precision="ieee")
            scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
        else:
            values = slots + KV_HEADS * PAGE * DIM + dims[None, :]
            v = widened(tl.load(values, mask=is_stored & (dims < DIM)[None, :], other=0.0), q.dtype)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if is_rounded:
            key_scales, value_scales = load_scales(scales, _is_stored(keys, first_needed, end, WINDOW), q.dtype)
            scores *= key_scales[None, :] * scale_log2
        else:
            scores *= scale_log2
        if CAP_LOG2 > 0:
            scores = capped(scores, CAP_LOG2)
        if bias is not None:
            ahead = tl.minimum(tl.maximum(keys[None, :] - query_positions, -REACH), REACH)
            scores += tl.load(bias + heads[:, None] * (2 * REACH + 1) + REACH + ahead) * _LOG2_E
        visible = keys[None, :] <= last_visible
        if WINDOW:
            visible &= keys[None, :] > query_positions - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        raised = tl.maximum(maxima, tl.max(scores, axis=1))
        shrink = tl.exp2(maxima - raised)
        weights = tl.exp2(scores - raised[:, None])
        totals = totals * shrink + tl.sum(weights, axis=1)
        if is_rounded:
            weights *= (key_scales if TAIL else value_scales)[None, :]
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
    queries: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    out: tl.tensor,
    block_tables_stride: int,
    num_sequences: int,
    scale_log2: float,
    query_starts: tl.tensor,
    bias: tl.tensor,
    visible_ends: tl.tensor,
    REACH: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP_LOG2: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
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
    members = first_query + tl.arange(0, BLOCK_M)
    is_real = (members < num_queries)[:, None]
    tokens = (first_token + members // GROUP).to(tl.int64)[:, None]
    heads = kv_head * GROUP + members % GROUP
    query_positions = (first_position + members // GROUP)[:, None]
    if not CAUSAL:
        last_position = first_position + num_queries // GROUP - 1
        last_visible = tl.minimum(query_positions + (WINDOW - 1 if WINDOW else last_position), last_position)
    elif visible_ends is not None:
        last_visible = tl.load(visible_ends + tokens, mask=is_real, other=0) - 1
    else:
        last_visible = query_positions
    length = tl.max(tl.where(is_real & (row >= 0), last_visible + 1, 0))  # padding sees no key, and its output is zero

    q, q_tails = _load_queries(
        queries + tokens * STRIDE + heads[:, None] * (DIM + TAIL), is_real, DIM, TAIL, BLOCK_D, BLOCK_T
    )
    earliest = first_position + first_query // GROUP
    result, _ = _over_keys(
        q,
        q_tails,
        query_positions,
        last_visible,
        cache,
        kv_head,
        block_tables + row * block_tables_stride,
        _first_key(earliest, WINDOW, BLOCK_N),
        earliest + 1 - WINDOW,
        length,
        scale_log2,
        sinks,
        True,
        bias,
        heads,
        REACH,
        WINDOW,
        CAP_LOG2,
        KV_HEADS,
        DIM,
        TAIL,
        PAGE,
        BLOCK_N,
    )
    dims = tl.arange(0, BLOCK_D)[None, :]
    places = (tokens * GROUP * KV_HEADS + heads[:, None]) * DIM + dims
    tl.store(out + places, result.to(out.dtype.element_ty), mask=is_real & (dims < DIM))


@triton.jit
def _length_and_tiles(
    rows: tl.tensor, positions: tl.tensor, WINDOW: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each sequence's length and number of tiles. Padding has a tile too, so that its zeros are written."""
    length = tl.where(rows < 0, 0, positions + 1)
    return length, tl.maximum(tl.cdiv(length - _first_key(length - 1, WINDOW, BLOCK_N), BLOCK_N), 1)


@triton.jit(do_not_specialize=["num_sequences"])
def attend_in_shares(
    queries: tl.tensor,
    sinks: tl.tensor,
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
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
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
        starts = queries + sequence * STRIDE + heads[:, None] * (DIM + TAIL)
        q, q_tails = _load_queries(starts, (members < GROUP)[:, None], DIM, TAIL, BLOCK_D, BLOCK_T)
        skipped = _first_key(length - 1, WINDOW, BLOCK_N)
        low = skipped + tl.maximum(begin - first, 0) * BLOCK_N
        high = tl.minimum(length, skipped + (end - first) * BLOCK_N)
        is_first_piece = first >= begin  # only that one counts the sinks
        result, logs = _over_keys(
            q,
            q_tails,
            length - 1,
            length - 1,
            cache,
            kv_head,
            block_tables + row * block_tables_stride,
            low,
            length - WINDOW,
            high,
            scale_log2,
            sinks,
            is_first_piece,
            None,
            kv_head * GROUP + members % GROUP,
            0,
            WINDOW,
            CAP_LOG2,
            KV_HEADS,
            DIM,
            TAIL,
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


def _group_size(heads: int, cache: KVCache) -> int:
    """Returns how many query heads read a key together."""
    if not cache.latent_dim:
        return heads // cache.num_kv_heads
    return max(size for size in range(1, _WIDE_HEAD_QUERIES + 1) if heads % size == 0)


def attention(
    queries: Tensor,
    heads: int,
    cache: KVCache,
    batch: Batch,
    kind: Attention,
    extras: AttentionExtras,
    processors: int,
    deterministic: bool,
) -> Tensor:
    tokens, sequences, _ = batch.sizes
    group = _group_size(heads, cache)
    kv_heads = heads // group
    dim = cache.value_dim
    tail = cache.head_dim - dim
    block_d = max(16, triton.next_power_of_2(dim))
    out = queries.new_empty(tokens, heads * dim)
    row_bytes = block_d * queries.element_size()
    tensors = (queries, extras.sinks, elements_of(cache), batch.token_rows, batch.positions, batch.block_tables, out)
    operands = (*tensors, batch.block_tables.stride(0), sequences, kind.scale * math.log2(math.e))
    options = {"KV_HEADS": kv_heads, "GROUP": group, "STRIDE": queries.shape[1], "DIM": dim, "TAIL": tail}
    options |= {"PAGE": BLOCK_SIZE, "BLOCK_D": block_d, "BLOCK_T": max(16, triton.next_power_of_2(tail))}
    scores = {"WINDOW": kind.window, "CAP_LOG2": kind.cap * math.log2(math.e)}
    if deterministic or tokens > sequences or not kind.is_causal:
        tile = _tile(64 if block_d <= _WIDE_HEAD else _WIDE_HEAD_QUERIES, row_bytes)
        programs = (tokens * group // tile.rows + sequences) * kv_heads
        reach = 0 if extras.relative_bias is None else extras.relative_bias.shape[1] // 2
        more = (batch.query_starts, extras.relative_bias, extras.visible_ends, reach, kind.is_causal)
        attend[(programs,)](*operands, *more, **options, **scores, **tile.options)
        return out
    tile = _tile(max(16, triton.next_power_of_2(group)), row_bytes)
    shares = max(1, _PROGRAMS_PER_PROCESSOR * processors // kv_heads)
    pieces = queries.new_empty(2 * shares * heads, dim, dtype=torch.float32)
    scratch = (pieces, pieces.new_empty(len(pieces)), queries.new_empty(shares, 2, dtype=torch.int32))
    block_s = max(512, triton.next_power_of_2(sequences))
    attend_in_shares[kv_heads, shares](*operands, *scratch, **options, **scores, BLOCK_S=block_s, **tile.options)
    merge_pieces[heads, shares](
        *scratch, out, HEADS=heads, DIM=dim, BLOCK_P=16, BLOCK_D=block_d, num_warps=1, launch_pdl=starts_early()
    )
    return out
