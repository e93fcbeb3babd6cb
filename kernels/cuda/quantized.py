"""8-bit and 4-bit weights. They are widened in registers, so memory holds and carries only the small form."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.kernels.cuda.matmul import store_tile
from continuo.kernels.cuda.rows import token_id_of
from continuo.kernels.quantize import GROUP_SIZES, quantize

_WEIGHTS_AT_ONCE = 1 << 24  # bounds the float32 copies that quantising makes


class QuantizedMatrix(NamedTuple):
    levels: Tensor  # int8 [outputs, bytes]; with 4 bits, the earlier input is a byte's low half
    scales: Tensor  # float16 [outputs, groups]
    offsets: Tensor  # likewise; with 8 bits, the scales again, unread
    bias: Tensor | None
    inputs: int
    bits: int


def pack(parts: Sequence[Tensor], bias: Tensor | None, bits: int, device: torch.device) -> QuantizedMatrix:
    inputs, pieces = parts[0].shape[1], []
    for rows in (rows for part in parts for rows in torch.split(part, max(1, _WEIGHTS_AT_ONCE // inputs))):
        levels, scales, offsets = (field.flatten(1) for field in quantize(rows.to(device), bits))
        pieces.append((levels if bits == 8 else levels[:, ::2] | levels[:, 1::2] << 4, scales, offsets))
    levels, scales, offsets = map(torch.cat, zip(*pieces, strict=True))
    return QuantizedMatrix(levels, scales, scales if bits == 8 else offsets, bias, inputs, bits)


@triton.jit
def _widen(
    levels: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    outputs: tl.tensor,
    first_group: int,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """float32 [BLOCK_N, BLOCK_K]: the weights of `outputs` from `first_group` on, and zeros past their end."""
    row_bytes: tl.constexpr = GROUPS * GROUP * BITS // 8
    places = first_group * (GROUP * BITS // 8) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    values = tl.load(levels + outputs[:, None] * row_bytes + places, mask=places < row_bytes, other=0)
    if BITS == 4:
        values = tl.interleave(values & 15, (values >> 4) & 15)
    groups = first_group + tl.arange(0, BLOCK_K // GROUP)[None, :]
    at = outputs[:, None] * GROUPS + groups
    weights = tl.reshape(values.to(tl.float32), (BLOCK_N, BLOCK_K // GROUP, GROUP))
    weights *= tl.load(scales + at, mask=groups < GROUPS, other=0.0).to(tl.float32)[:, :, None]
    if BITS == 4:
        weights += tl.load(offsets + at, mask=groups < GROUPS, other=0.0).to(tl.float32)[:, :, None]
    return tl.reshape(weights, (BLOCK_N, BLOCK_K))


@triton.jit(do_not_specialize=["num_rows"])
def quantized_linear(
    x: tl.tensor,
    levels: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    outputs: int,
    HAS_BIAS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    left = x + tl.minimum(rows, num_rows - 1)[:, None] * INPUTS + depth[None, :]
    read = tl.minimum(columns, outputs - 1)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for group in range(0, GROUPS, BLOCK_K // GROUP):
        a = tl.load(left + group * GROUP, mask=depth[None, :] < INPUTS - group * GROUP, other=0.0)
        b = _widen(levels, scales, offsets, read, group, GROUPS, BITS, GROUP, BLOCK_N, BLOCK_K)
        sums = tl.dot(a, tl.trans(b.to(a.dtype)), sums, input_precision="ieee")
    store_tile(sums, bias, out, rows, columns, num_rows, outputs, HAS_BIAS)


@triton.jit
def quantized_embed(
    levels: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    token_ids: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    token_ids_stride: int,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    token_id = token_id_of(token, token_ids, token_rows, positions, token_ids_stride)
    values = _widen(levels, scales, offsets, token_id + tl.zeros((1,), tl.int64), 0, GROUPS, BITS, GROUP, 1, BLOCK_K)
    columns = tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + token * INPUTS + columns, values, mask=columns < INPUTS)


def _format(matrix: QuantizedMatrix) -> dict[str, int]:
    groups = matrix.scales.shape[1]
    return {"INPUTS": matrix.inputs, "GROUPS": groups, "BITS": matrix.bits, "GROUP": GROUP_SIZES[matrix.bits]}


def linear(x: Tensor, matrix: QuantizedMatrix, deterministic: bool) -> Tensor:
    outputs = len(matrix.levels)
    out = x.new_empty(len(x), outputs)
    # A few rows are bound by memory, which many narrow programs read faster. Another tile may sum in another order.
    block_m, block_n, block_k = (16, 32, 128) if len(x) <= 16 and not deterministic else (64, 64, 64)
    quantized_linear[triton.cdiv(len(x), block_m), triton.cdiv(outputs, block_n)](
        *(x, *matrix[:3], out if matrix.bias is None else matrix.bias, out, len(x), outputs),
        HAS_BIAS=matrix.bias is not None,
        **_format(matrix),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return out


def embed(table: QuantizedMatrix, inputs: Sequence[Tensor], out: Tensor) -> None:
    """`inputs` are a batch's token ids, token rows and positions."""
    block = max(triton.next_power_of_2(table.inputs), GROUP_SIZES[table.bits])
    quantized_embed[(len(out),)](*table[:3], *inputs, out, inputs[0].stride(0), **_format(table), BLOCK_K=block)
