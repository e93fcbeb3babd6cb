"""A matrix product whose sums run in one order for any number of rows. cuBLAS splits them by shape."""

import triton
import triton.language as tl
from torch import Tensor

from continuo.kernels.cuda.launch import Tile, wait_for_inputs
from continuo.kernels.ops import PlainMatrix

# Largest first. A tile's size changes no bit: each sum takes the same steps over the inputs, on the same tensor cores.
_TILES = (Tile(128, 128, 4, 3), Tile(64, 128, 4, 4), Tile(64, 64, 4, 6), Tile(64, 32, 4, 8))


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
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)
    left, right = x + rows * inputs + depth[None, :], weight + columns * inputs + depth[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    wait_for_inputs()
    for k in range(0, inputs, BLOCK_K):
        a = tl.load(left + k, mask=(rows < num_rows) & (depth[None, :] < inputs - k), other=0.0)
        b = tl.load(right + k, mask=(columns < outputs) & (depth[:, None] < inputs - k), other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if HAS_BIAS:
        sums += tl.load(bias + columns, mask=columns < outputs, other=0.0).to(tl.float32)
    tl.store(
        out + rows * outputs + columns, sums.to(out.dtype.element_ty), mask=(rows < num_rows) & (columns < outputs)
    )


def invariant_linear(x: Tensor, matrix: PlainMatrix, processors: int) -> Tensor:
    outputs, inputs = matrix.weight.shape
    out = x.new_empty(len(x), outputs)
    for tile in _TILES:
        grid = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.columns)
        if tile.rows < len(x) + 64 and grid[0] * grid[1] >= 0.75 * processors:
            break
    linear[grid](
        *(x, matrix.weight, out if matrix.bias is None else matrix.bias, out, len(x), outputs, inputs),
        HAS_BIAS=matrix.bias is not None,
        BLOCK_K=128 // x.element_size(),
        **tile.options,
    )
    return out
