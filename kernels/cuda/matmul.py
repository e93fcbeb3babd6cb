"""A matrix product whose sums run in one order for any number of rows. cuBLAS splits them by shape."""

import triton
import triton.language as tl


@triton.jit
def store_tile(
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    num_rows: int,
    outputs: int,
    HAS_BIAS: tl.constexpr,
) -> None:
    if HAS_BIAS:
        sums += tl.load(bias + columns, mask=columns < outputs, other=0.0).to(tl.float32)[None, :]
    inside = (rows[:, None] < num_rows) & (columns[None, :] < outputs)
    tl.store(out + rows[:, None] * outputs + columns[None, :], sums.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    outputs: int,
    inputs: int,
    HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # Rows vary fastest, so programs that run together share a tile of weights in the L2 cache.
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    # Past the edge, read the last row or column again; the store drops those results.
    left = x + tl.minimum(rows, num_rows - 1)[:, None] * inputs + depth[None, :]
    right = weight + tl.minimum(columns, outputs - 1)[None, :] * inputs + depth[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, inputs, BLOCK_K):
        a = tl.load(left + k, mask=depth[None, :] < inputs - k, other=0.0)
        b = tl.load(right + k, mask=depth[:, None] < inputs - k, other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    store_tile(sums, bias, out, rows, columns, num_rows, outputs, HAS_BIAS)
