"""8-bit and 4-bit weights. They are widened in registers, so memory holds and carries only the small form.

An output's inputs are cut into spans of 256, which is 32 // BITS groups. A span has one 32-bit word for each place in
a group, and each group has its own bits of those words. So a group widens with no exchange between threads.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from continuo.kernels.cuda.experts import Groups, group_arguments, rows_of_tile
from continuo.kernels.cuda.launch import Tile, starts_early, wait_for_inputs
from continuo.kernels.cuda.rows import token_id_of
from continuo.kernels.quantize import GROUP_SIZES, Quantized, Weight, quantize, rows_of, shape_of

_WEIGHTS_AT_ONCE = 1 << 24  # bounds the float32 copies that quantising makes
_MAX_SPLITS = 16
SPAN = tl.constexpr(256)


class QuantizedMatrix(NamedTuple):
    words: Tensor  # int32 [spans, outputs, group size], of levels from 0 up
    grids: Tensor  # int32 [groups, outputs]: a float16 scale, and above it a float16 offset
    bias: Tensor | None
    inputs: int
    bits: int


def pack(parts: Sequence[Weight], bias: Tensor | None, bits: int, device: torch.device) -> QuantizedMatrix:
    inputs = shape_of(parts[0])[1]
    words = []
    grids = []
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=device)[:, None]
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    padding = -inputs % SPAN.value
    for rows in (rows_of(part, slice(at, at + step)) for part in parts for at in range(0, shape_of(part)[0], step)):
        if isinstance(rows, Quantized):
            levels, scales, offsets = (
                functional.pad(array.to(device), (0, 0, 0, padding // GROUP_SIZES[bits])) for array in rows
            )
        else:
            levels, scales, offsets = quantize(functional.pad(rows.to(device), (0, padding)), bits)
        levels = levels.int().reshape(len(levels), -1, len(shifts), GROUP_SIZES[bits])
        if bits == 8:
            levels = levels + 128
            offsets = scales * -128
        words.append((levels << shifts).sum(2, dtype=torch.int32).transpose(0, 1))
        grids.append(torch.cat([scales, offsets], 2).view(torch.int32)[:, :, 0].T)
    return QuantizedMatrix(torch.cat(words, 1).contiguous(), torch.cat(grids, 1).contiguous(), bias, inputs, bits)


@triton.jit
def _widen(words: tl.tensor, grids: tl.tensor, INDEX: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Returns group INDEX of a span, in float32. Converting integers is slow, so a level becomes a 1.0's fraction."""
    one = (grids & 0x8000) | 0x3F800000  # no scale is negative. A constant would cost each weight an instruction
    shift: tl.constexpr = 15 - INDEX * BITS // 8 * 8
    lowest: tl.constexpr = 15 + INDEX * BITS % 8
    moved = words << shift if shift >= 0 else words >> -shift
    fractions = ((moved & (((1 << BITS) - 1) << lowest)) | one).to(tl.float32, bitcast=True)
    scales = grids.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (23 - lowest))
    offsets = (grids >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return fractions * scales + (offsets - scales)


@triton.jit(do_not_specialize=["num_rows", "spans_per_split"])
def quantized_linear(
    x: tl.tensor,
    words: tl.tensor,
    grids: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    outputs: int,
    inputs: int,
    spans_per_split: int,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_rows: int,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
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
    split = tl.program_id(2)
    spans = tl.cdiv(inputs, SPAN)
    depth = tl.arange(0, GROUP)
    words += (expert * outputs + columns[:, None]) * GROUP + depth[None, :]
    grids += expert * outputs + columns
    x += rows // PAIRS_PER_ROW * inputs + depth[:, None]
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for span in range(split * spans_per_split, tl.minimum(spans, (split + 1) * spans_per_split)):
        packed = tl.load(words + span * stride * GROUP, mask=columns[:, None] < outputs, other=0)
        for index in tl.static_range(SPAN // GROUP):
            group = span * (SPAN // GROUP) + index
            grid = tl.load(grids + group * stride, mask=columns < outputs, other=0)
            b = tl.load(x + group * GROUP, mask=real & (depth[:, None] < inputs - group * GROUP), other=0.0)
            sums = tl.dot(_widen(packed, grid[:, None], index, BITS).to(b.dtype), b, sums, input_precision="ieee")
    if bias is not None:
        added = tl.load(bias + expert * outputs + columns, mask=columns < tl.where(split == 0, outputs, 0), other=0.0)
        sums += added.to(tl.float32)[:, None]
    inside = real & (columns[:, None] < outputs)
    tl.store(out + (split * num_rows + rows) * outputs + columns[:, None], sums.to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["num_splits"])
def add_splits(
    partials: tl.tensor, out: tl.tensor, size: int, num_splits: int, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    splits = tl.arange(0, BLOCK_S)[:, None]
    wait_for_inputs()
    values = tl.load(partials + splits * size + places, mask=(splits < num_splits) & (places < size), other=0.0)
    tl.store(out + places, tl.sum(values, axis=0).to(out.dtype.element_ty), mask=places < size)


@triton.jit
def quantized_embed(
    words: tl.tensor,
    grids: tl.tensor,
    token_ids: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    token_ids_stride: int,
    outputs: int,
    inputs: int,
    scale: float,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    depth = tl.arange(0, GROUP)
    token_id = token_id_of(token, token_ids, token_rows, positions, token_ids_stride).to(tl.int64)
    packed = tl.load(words + (span * outputs + token_id) * GROUP + depth)
    for index in tl.static_range(SPAN // GROUP):
        group = span * (SPAN // GROUP) + index
        values = _widen(packed, tl.load(grids + group * outputs + token_id), index, BITS)
        tl.store(out + token * inputs + group * GROUP + depth, values * scale, mask=group * GROUP + depth < inputs)


def _tile(x: Tensor, rows: int, deterministic: bool) -> tuple[Tile, int]:
    """Returns the tile, and how many of its programs keep a processor busy."""
    if x.element_size() == 4:  # twice the shared memory, and no tensor cores
        return Tile(16, 64, 4, 2), 2
    if deterministic or rows > 32:
        return Tile(64, 128, 4, 2), 2
    return Tile(8 if rows <= 8 else 16, 128, 4, 3), 2


def linear(
    x: Tensor, matrix: QuantizedMatrix, processors: int, deterministic: bool, groups: Groups | None = None
) -> Tensor:
    """Multiplies `x` by the matrix. With `groups`, it holds every expert, and the result has a row for each pair."""
    experts = len(groups.counts) if groups else 1
    rows = groups.num_pairs if groups else len(x)
    spans, outputs, group = matrix.words.shape
    tile, per_processor = _tile(x, rows // experts, deterministic)
    outputs //= experts
    tiles = groups.num_tiles(tile.rows) if groups else triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.columns)
    # A few tiles cannot occupy every processor unless their sums are split, which changes the order of the sums.
    wanted = min(_MAX_SPLITS, max(1, per_processor * processors // max(1, tiles[0] * tiles[1])))
    spans_per_split = spans if deterministic or groups else triton.cdiv(spans, wanted)
    splits = triton.cdiv(spans, spans_per_split)
    out = x.new_empty(rows, outputs)
    partials = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    quantized_linear[(*tiles, splits)](
        *(x, matrix.words, matrix.grids, matrix.bias, partials, outputs, matrix.inputs, spans_per_split),
        BITS=matrix.bits,
        GROUP=group,
        **group_arguments(groups, len(x)) | tile.options,
    )
    if splits > 1:
        add_splits[(triton.cdiv(out.numel(), 256),)](
            partials, out, out.numel(), splits, BLOCK_S=_MAX_SPLITS, BLOCK=256, num_warps=2, launch_pdl=starts_early()
        )
    return out


def embed(table: QuantizedMatrix, inputs: Sequence[Tensor], out: Tensor, scale: float) -> None:
    """Looks up each token's row. `inputs` are a batch's token ids, token rows and positions."""
    spans, outputs, group = table.words.shape
    sizes = (inputs[0].stride(0), outputs, table.inputs)
    quantized_embed[len(out), spans](*table[:2], *inputs, out, *sizes, scale, BITS=table.bits, GROUP=group, num_warps=1)
