"""Kernels that treat each row of activations on its own. All of them compute in float32.

A token whose row is negative is padding: it reads no table and writes to no cache.
"""

import triton
import triton.language as tl

from continuo.kernels.cuda.launch import wait_for_inputs


@triton.jit
def token_id_of(
    token: tl.tensor, token_ids: tl.tensor, token_rows: tl.tensor, positions: tl.tensor, token_ids_stride: int
) -> tl.tensor:
    row = tl.load(token_rows + token).to(tl.int64)
    return tl.load(token_ids + row * token_ids_stride + tl.load(positions + token), mask=row >= 0, other=0)


@triton.jit
def embed(
    table: tl.tensor,
    token_ids: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    token_ids_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    token_id = token_id_of(token, token_ids, token_rows, positions, token_ids_stride)
    columns = tl.arange(0, BLOCK)
    values = tl.load(table + token_id.to(tl.int64) * WIDTH + columns, mask=columns < WIDTH)
    tl.store(out + token * WIDTH + columns, values.to(tl.float32), mask=columns < WIDTH)


@triton.jit
def rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, mask=inside, other=0.0)
    wait_for_inputs()
    x = tl.load(residual + at, mask=inside, other=0.0)
    if ADDS:
        x += tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x, mask=inside)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=inside)


@triton.jit
def gated_silu(gate_and_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    wait_for_inputs()
    gate = tl.load(gate_and_up + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_and_up + (row * 2 + 1) * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    gated = gate / (1.0 + tl.exp(tl.minimum(-gate, 80.0))) * up
    tl.store(out + row * WIDTH + columns, gated.to(out.dtype.element_ty), mask=inside)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    cache: tl.tensor,
    norm_weights: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    block_tables: tl.tensor,
    block_tables_stride: int,
    eps: float,
    NORMS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Each program takes a few of one token's heads: queries, then keys, then values."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(token_rows + token).to(tl.int64)
    position = tl.load(positions + token, mask=row >= 0, other=0).to(tl.int64)
    block = tl.load(block_tables + row * block_tables_stride + position // PAGE, mask=row >= 0, other=0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = column < DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    cos = tl.load(rope + position * DIM + column, mask=in_half, other=0.0)
    sin = tl.load(rope + position * DIM + DIM // 2 + column, mask=in_half, other=0.0)
    wait_for_inputs()
    if row < 0:
        return
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, mask=inside, other=0.0).to(tl.float32)
    a, b = low, high
    if NORMS:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1, keep_dims=True) / DIM + eps)
        weights = norm_weights + tl.where(head < HEADS, 0, DIM) + column
        a = a * scale * tl.load(weights, mask=inside, other=0.0)
        b = b * scale * tl.load(weights + DIM // 2, mask=inside, other=0.0)
    is_value = head >= HEADS + KV_HEADS
    low = tl.where(is_value, low, a * cos - b * sin).to(qkv.dtype.element_ty)
    high = tl.where(is_value, high, b * cos + a * sin).to(qkv.dtype.element_ty)
    tl.store(source, low, mask=inside & (head < HEADS))
    tl.store(source + DIM // 2, high, mask=inside & (head < HEADS))

    target = cache + ((block * 2 * KV_HEADS + head - HEADS) * PAGE + position % PAGE) * DIM + column
    tl.store(target, low, mask=inside & (head >= HEADS))
    tl.store(target + DIM // 2, high, mask=inside & (head >= HEADS))
