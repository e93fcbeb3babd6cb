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
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    token_id = token_id_of(token, token_ids, token_rows, positions, token_ids_stride)
    columns = tl.arange(0, BLOCK)
    values = tl.load(table + token_id.to(tl.int64) * WIDTH + columns, mask=columns < WIDTH)
    tl.store(out + token * WIDTH + columns, values.to(tl.float32) * scale, mask=columns < WIDTH)


@triton.jit
def gather_rows(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, KEEPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    index = tl.load(indices + token).to(tl.int64)
    found = columns < tl.where(index >= 0, WIDTH, 0)
    values = tl.load(table + index * WIDTH + columns, mask=found, other=0.0)
    tl.store(out + token * WIDTH + columns, values, mask=found if KEEPS else columns < WIDTH)


@triton.jit
def norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: float,
    scale: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gains = tl.load(weight + columns, mask=inside, other=0.0)
    wait_for_inputs()
    x = tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        x += scale * tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + at, x.to(residual.dtype.element_ty), mask=inside)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    if bias is not None:
        normed += tl.load(bias + columns, mask=inside, other=0.0)
    tl.store(out + at, normed.to(out.dtype.element_ty), mask=inside)


@triton.jit
def activate(
    x: tl.tensor, out: tl.tensor, FUNCTION: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x += row * WIDTH * (2 if GATED else 1) + columns
    wait_for_inputs()
    value = tl.load(x, mask=inside, other=0.0).to(tl.float32)
    if FUNCTION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.70710678)
    else:
        slope = 1.0 if FUNCTION == "silu" else 1.5957691216 + 0.0713548163 * value * value
        value /= 1.0 + tl.exp(tl.minimum(-value * slope, 80.0))
    if GATED:
        value *= tl.load(x + WIDTH, mask=inside, other=0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, value.to(out.dtype.element_ty), mask=inside)


@triton.jit
def capped(x: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Replaces x with CAP * tanh(x / CAP)."""
    return CAP - 2 * CAP / (1.0 + tl.exp(tl.minimum(x * (2 / CAP), 80.0, propagate_nan=tl.PropagateNan.ALL)))


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * WIDTH + columns
    values = tl.load(x, mask=columns < WIDTH, other=0.0)
    tl.store(x, capped(values.to(tl.float32), CAP).to(values.dtype), mask=columns < WIDTH)


@triton.jit
def rope_and_cache(
    qkv: tl.tensor,
    rope: tl.tensor,
    rope_rows: tl.tensor,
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
    """Rotates and caches a few of one token's heads in each program: queries, then keys, then values."""
    token = tl.program_id(0).to(tl.int64)
    row = tl.load(token_rows + token).to(tl.int64)
    position = tl.load(positions + token, mask=row >= 0, other=0).to(tl.int64)
    block = tl.load(block_tables + row * block_tables_stride + position // PAGE, mask=row >= 0, other=0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = column < DIM // 2
    inside = in_half & (head < HEADS + 2 * KV_HEADS)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * DIM + column
    rotation = rope + tl.load(rope_rows + token, mask=row >= 0, other=0).to(tl.int64) * DIM
    cos = tl.load(rotation + column, mask=in_half, other=0.0)
    sin = tl.load(rotation + DIM // 2 + column, mask=in_half, other=0.0)
    wait_for_inputs()
    if row < 0:
        return
    low = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(source + DIM // 2, mask=inside, other=0.0).to(tl.float32)
    a = low
    b = high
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
