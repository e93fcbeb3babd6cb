"""A matrix product whose sums run in one order for any number of rows. cuBLAS splits them by shape."""

import triton
import triton.language as tl
from torch import Tensor

from continuo.kernels.cuda.experts import Groups, group_arguments, rows_of_tile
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
    out_stride: int,
    outputs: int,
    inputs: int,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    wait_for_inputs()
    # Rows vary fastest, so programs that run together share a tile of weights in the L2 cache.
    rows, real, expert = rows_of_tile(pairs, counts, num_rows, EXPERTS, BLOCK_M)
    if EXPERTS > 0 and expert == EXPERTS:
        return
    rows = rows[:, None]
    real = real[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    depth = tl.arange(0, BLOCK_K)
    left = x + rows // PAIRS_PER_ROW * inputs + depth[None, :]
    right = weight + (expert * outputs + columns) * inputs + depth[:, None]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, inputs, BLOCK_K):
        a = tl.load(left + k, mask=real & (depth[None, :] < inputs - k), other=0.0)
        b = tl.load(right + k, mask=(columns < outputs) & (depth[:, None] < inputs - k), other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + expert * outputs + columns, mask=columns < outputs, other=0.0).to(tl.float32)
    tl.store(out + rows * out_stride + columns, sums.to(out.dtype.element_ty), mask=real & (columns < outputs))


def invariant_linear(x: Tensor, matrix: PlainMatrix, out: Tensor, processors: int, groups: Groups | None) -> None:
    """Multiplies `x` by the matrix. With `groups`, it holds every expert, and `out` has a row for each pair."""
    experts = len(groups.counts) if groups else 1
    rows, outputs = out.shape
    inputs = matrix.weight.shape[1]
    for tile in _TILES:
        grid = (
            groups.num_tiles(tile.rows) if groups else triton.cdiv(rows, tile.rows),
            triton.cdiv(outputs, tile.columns),
        )
        most_rows = rows // experts + (64 if groups else 63)
        if tile.rows <= most_rows and grid[0] * grid[1] >= 0.75 * processors:
            break
    options = group_arguments(groups, len(x)) | tile.options
    linear[grid](x, *matrix, out, out.stride(0), outputs, inputs, BLOCK_K=128 // x.element_size(), **options)
