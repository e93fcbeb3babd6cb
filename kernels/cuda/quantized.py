"""Products and look-ups with quantised weights. They are widened in registers, so memory carries the small form."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.kernels.cuda.experts import Groups, group_arguments, rows_of_tile
from continuo.kernels.cuda.launch import Tile, starts_early, wait_for_inputs
from continuo.kernels.cuda.packing import QuantizedMatrix
from continuo.kernels.cuda.rows import token_id_of
from continuo.kernels.cuda.widening import SPAN, load_codes, load_row_scales, load_scales, widen

_MAX_SPLITS = 16


@triton.jit(do_not_specialize=["num_rows", "spans_per_split"])
def quantized_linear(
    x: tl.tensor,
    codes: tl.tensor,
    more_codes: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    outputs: int,
    inputs: int,
    spans_per_split: int,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Multiplies with the weights on the left, where tensor cores read registers. `out` has a matrix per split."""
    wait_for_inputs()
    rows, real, expert = rows_of_tile(pairs, counts, num_rows, EXPERTS, BLOCK_M)
    if EXPERTS > 0 and expert == EXPERTS:
        return
    rows = rows[None, :]
    real = real[None, :]
    stride = outputs * (EXPERTS if EXPERTS else 1)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    is_output = columns < outputs
    weight_rows = expert * outputs + columns
    split = tl.program_id(2)
    spans = tl.cdiv(inputs, SPAN)
    places = tl.arange(0, FORMAT.depth)[:, None]
    x += rows // PAIRS_PER_ROW * inputs + places
    by_row = load_row_scales(row_scales, weight_rows, is_output, stride, FORMAT)
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for span in range(split * spans_per_split, tl.minimum(spans, (split + 1) * spans_per_split)):
        span_codes = load_codes(codes, more_codes, shifts, weight_rows, is_output, span, stride, inputs, FORMAT)
        span_scales = load_scales(scales, weight_rows, is_output, span, stride, FORMAT)
        for index in tl.static_range(SPAN // FORMAT.depth):
            first = span * SPAN + index * FORMAT.depth
            b = tl.load(x + first, mask=real & (places < inputs - first), other=0.0)
            a = widen(span_codes, span_scales, by_row, index, FORMAT, EXACT=b.dtype == tl.float32)
            sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
    if bias is not None:
        added = tl.load(bias + weight_rows, mask=columns < tl.where(split == 0, outputs, 0), other=0.0)
        sums += added.to(tl.float32)[:, None]
    out += (split * num_rows + rows) * out_stride + columns[:, None]
    tl.store(out, sums.to(out.dtype.element_ty), mask=real & is_output[:, None])


@triton.jit(do_not_specialize=["num_splits"])
def add_splits(
    partials: tl.tensor,
    out: tl.tensor,
    out_stride: int,
    outputs: int,
    num_splits: int,
    BLOCK_S: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, BLOCK_S)[:, None]
    partials += (splits * tl.num_programs(0) + row) * outputs + columns
    wait_for_inputs()
    values = tl.load(partials, mask=(splits < num_splits) & (columns < outputs), other=0.0)
    tl.store(out + row * out_stride + columns, tl.sum(values, axis=0).to(out.dtype.element_ty), mask=columns < outputs)


@triton.jit
def quantized_embed(
    codes: tl.tensor,
    more_codes: tl.tensor,
    shifts: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    token_ids: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    token_ids_stride: int,
    first_id: int,
    num_ids: int,
    inputs: int,
    scale: float,
    FORMAT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    row = token_id_of(token, token_ids, token_rows, positions, token_ids_stride).to(tl.int64) - first_id
    rows = row + tl.arange(0, 1)
    is_here = (rows >= 0) & (rows < num_ids)
    by_row = load_row_scales(row_scales, rows, is_here, num_ids, FORMAT)
    span_codes = load_codes(codes, more_codes, shifts, rows, is_here, span, num_ids, inputs, FORMAT)
    span_scales = load_scales(scales, rows, is_here, span, num_ids, FORMAT)
    for index in tl.static_range(SPAN // FORMAT.depth):
        columns = span * SPAN + index * FORMAT.depth + tl.arange(0, FORMAT.depth)[None, :]
        values = widen(span_codes, span_scales, by_row, index, FORMAT, EXACT=True)
        tl.store(out + token * inputs + columns, values * scale, mask=is_here[:, None] & (columns < inputs))


def _tile(x: Tensor, rows: int, deterministic: bool) -> tuple[Tile, int]:
    """Returns the tile, and how many of its programs keep a processor busy."""
    if x.element_size() == 4:  # twice the shared memory, and no tensor cores
        return Tile(16, 64, 4, 2), 2
    if deterministic or rows > 32:
        return Tile(64, 128, 4, 2), 2
    return Tile(8 if rows <= 8 else 16, 128, 4, 3), 2


def linear(
    x: Tensor, matrix: QuantizedMatrix, out: Tensor, processors: int, deterministic: bool, groups: Groups | None
) -> None:
    """Multiplies `x` by the matrix. With `groups`, it holds every expert, and `out` has a row for each pair."""
    rows, outputs = out.shape
    spans = len(matrix.scales)
    tile, per_processor = _tile(x, rows // len(groups.counts) if groups else rows, deterministic)
    tiles = groups.num_tiles(tile.rows) if groups else triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns)
    # A few tiles cannot occupy every processor unless their sums are split, which changes the order of the sums.
    wanted = min(_MAX_SPLITS, max(1, per_processor * processors // max(1, tiles[0] * tiles[1])))
    spans_per_split = spans if deterministic or groups else triton.cdiv(spans, wanted)
    splits = triton.cdiv(spans, spans_per_split)
    partials = out if splits == 1 else x.new_empty(splits * rows, outputs, dtype=torch.float32)
    quantized_linear[(*tiles, splits)](
        *(x, *matrix.arrays, matrix.bias, partials, partials.stride(0), outputs, matrix.inputs, spans_per_split),
        FORMAT=matrix.format,
        **group_arguments(groups, len(x)) | tile.options,
    )
    if splits > 1:
        options = {"BLOCK_S": _MAX_SPLITS, "BLOCK": 256, "num_warps": 2, "launch_pdl": starts_early()}
        add_splits[rows, triton.cdiv(outputs, 256)](partials, out, out.stride(0), outputs, splits, **options)


def embed(table: QuantizedMatrix, first_id: int, inputs: Sequence[Tensor], out: Tensor, scale: float) -> None:
    """Fills the rows of the tokens that the table has. `inputs` are a batch's token ids, token rows and positions."""
    spans, _, num_ids = table.scales.shape
    quantized_embed[len(out), spans](
        *(*table.arrays, *inputs, out, inputs[0].stride(0), first_id, num_ids, table.inputs, scale),
        FORMAT=table.format,
        num_warps=1,
        enable_fp_fusion=False,  # `Quantized.restored` rounds the product before it adds the offset
    )
