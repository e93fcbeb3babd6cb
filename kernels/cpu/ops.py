"""The ops on the C++ kernels. Activations are float32."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from continuo.configs.limits import BLOCK_SIZE
from continuo.configs.model import Activation, Attention
from continuo.kernels.cpu import library as native
from continuo.kernels.cpu.memory import Arena, map_bytes
from continuo.kernels.cpu.program import SAMPLES, TOKENS, Program
from continuo.kernels.ops import (
    AllGather,
    Batch,
    Forward,
    HostWork,
    KVCache,
    MatrixGroup,
    Norm,
    QKNorm,
    query_heads,
    run_at_once,
)
from continuo.kernels.quantize import Quantized, Weight, shape_of
from continuo.kernels.sampling import SAMPLE_WORDS, SamplingTables

_DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # `DType` in native/formats.h
_QUANTIZED_CODES = {8: 3, 4: 4}
_COMPACT = 5
_FUNCTIONS = {"silu": 1, "gelu_tanh": 2, "gelu": 3}  # `Function` in native/rows.h


@dataclass(frozen=True, slots=True)
class PanelMatrix:
    panels: Tensor
    bias: Tensor
    outputs: int
    inputs: int
    format: int


class CpuOps:
    """An op runs at once, or inside `record` joins a program that one native call replays."""

    dtype = torch.float32

    def __init__(self, cache_dtype: torch.dtype, threads: int, instruction_set: str | None = None) -> None:
        self.device = torch.device("cpu")
        self.name = instruction_set or native.supported_instruction_sets()[-1]
        self._library = native.load_library(self.name)
        self._context = self._library.continuo_new_context(threads)
        if not self._context:
            raise ValueError(f"cannot start {threads} threads; lower --threads")
        weakref.finalize(self, self._library.continuo_free_context, self._context).atexit = False
        self._cache_dtype = cache_dtype
        self._arena = Arena()
        self._recording: Program | None = None

    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, bits: int | None = None) -> PanelMatrix:
        outputs, inputs = sum(shape_of(part)[0] for part in parts), shape_of(parts[0])[1]
        padded_bias = self._arena.zeros(_round_up(outputs, self._library.continuo_panel_width()), dtype=torch.float32)
        if bias is not None:
            padded_bias[:outputs] = bias

        def empty(code: int) -> PanelMatrix:
            size = self._library.continuo_packed_bytes(native.MatrixArgs(None, None, outputs, inputs, code))
            return PanelMatrix(self._arena.zeros(size, dtype=torch.uint8), padded_bias, outputs, inputs, code)

        if isinstance(parts[0], Quantized):
            matrix, arrays = (
                empty(_QUANTIZED_CODES[4]),
                [torch.cat(own).contiguous() for own in zip(*parts, strict=True)],
            )
            self._library.continuo_pack_levels(self._context, *map(_argument, (matrix, *arrays)))
            return matrix
        floats = [part for part in parts if isinstance(part, Tensor)]
        dtype = floats[0].dtype if all(part.dtype == floats[0].dtype for part in floats) else torch.float32
        floats = [part.to(dtype).contiguous() for part in floats]
        formats = [_QUANTIZED_CODES[bits] if bits else _DTYPE_CODES[dtype]]
        # With narrower vectors, unpacking would cost more than the memory that it saves.
        if not bits and dtype == torch.bfloat16 and self.name.startswith("avx512"):
            formats.insert(0, _COMPACT)
        rows = torch.cat([_argument(part) + torch.arange(len(part)) * inputs * dtype.itemsize for part in floats])
        for matrix in map(empty, formats):
            if self._library.continuo_pack(self._context, _argument(matrix), _argument(rows), _DTYPE_CODES[dtype]):
                break
            self._arena.take_back_last()
        return matrix

    def pack_stack(self, members: Sequence[Sequence[Weight]], bits: int | None = None) -> MatrixGroup[PanelMatrix]:
        return MatrixGroup(tuple(self.pack_matrix(parts, bits=bits) for parts in members), len(members))

    def pack_vector(self, weight: Tensor) -> Tensor:
        return self._arena.zeros(weight.numel(), dtype=torch.float32).view(weight.shape).copy_(weight)

    def close_arena(self) -> None:
        """So that its last slab goes with the weights in it."""
        self._arena = Arena()

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        # As in native/attention.h, where each 16-bit key and value has a 16-bit scale.
        vector_length = _round_up(head_dim, 16) + (1 if self._cache_dtype == torch.float16 else 0)
        block_values = num_kv_heads * 2 * BLOCK_SIZE * vector_length
        data = map_bytes(num_blocks * block_values * self._cache_dtype.itemsize)
        return KVCache(data.view(self._cache_dtype).view(num_blocks, block_values), num_kv_heads, head_dim)

    def embed(self, table: PanelMatrix, batch: Batch, scale: float = 1.0) -> Tensor:
        out = self._output(batch.sizes[0], table.inputs, TOKENS)
        self._launch("embed", batch.sizes, table, batch, scale, out)
        return out

    def gather_rows(self, table: Tensor, indices: Tensor, into: Tensor | None = None) -> Tensor:
        out = self._output(len(indices), table.shape[1], TOKENS) if into is None else into
        self._launch("gather_rows", (len(indices), 0, 0), table, indices, table.shape[1], into is not None, out)
        return out

    def linear(self, x: Tensor, matrix: PanelMatrix, activation: Activation | None = None) -> Tensor:
        return self._rowwise("linear", matrix.outputs, x, matrix, *_codes(activation))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        width = x.shape[1] >> activation.is_gated
        return self._rowwise("activate", width, x, width, *_codes(activation))

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        return self._rowwise("norm", len(norm.weight), residual, update, scale, *norm, len(norm.weight))

    def topk_router(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        return self._rowwise("route", 2 * count, logits, logits.shape[1], count, renormalizes)

    def grouped_mlp(
        self,
        x: Tensor,
        choices: Tensor,
        stacks: tuple[MatrixGroup[PanelMatrix], MatrixGroup[PanelMatrix]],
        activation: Activation | None = None,
        into: Tensor | None = None,
        join: AllGather | None = None,
    ) -> Tensor:
        (first, second), count = stacks, choices.shape[1] // 2
        rest, width = (first.size, *_codes(activation), into is not None), second.matrices[0].outputs
        if not join:
            return self._rowwise("mix", width, x, choices, count, first, second, *rest, out=into)
        hidden = join(self._rowwise("mix", count * first.matrices[0].outputs, x, choices, count, first, None, *rest))
        return self._rowwise("mix", width, hidden, choices, count, None, second, *rest, out=into)

    def on_host(self, x: Tensor, width: int, work: HostWork) -> Tensor:
        if not self._recording:
            return run_at_once(x, width, work)
        out = self._output(len(x), width, self._extent_of(x))
        self._launch("on_host", (0, 0, 0), self._extent_of(x), self._recording.host_call(work, x, out))
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        self._launch("soft_cap", (len(x), 0, 0), self._extent_of(x), cap, x.shape[1], x)
        return x

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: KVCache,
        batch: Batch,
        norm: QKNorm | None = None,
        rope_rows: Tensor | None = None,
    ) -> None:
        rope_rows = batch.positions if rope_rows is None else rope_rows
        heads = query_heads(qkv, cache)
        self._launch("rope_and_cache", batch.sizes, qkv, rope, rope_rows, cache, heads, batch, *norm or (None, 0))

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, kind: Attention) -> Tensor:
        heads = query_heads(qkv, cache)
        out = self._output(len(qkv), heads * cache.head_dim, TOKENS)
        self._launch("attention", batch.sizes, qkv, cache, heads, *kind, batch, out)
        return out

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        out = self._output(batch.sizes[2], x.shape[1], SAMPLES)
        self._launch("select_sampled", batch.sizes, x, batch, x.shape[1], out)
        return out

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        rows, vocab_size = logits.shape
        out = torch.zeros(rows, SAMPLE_WORDS, dtype=torch.int32)
        self._library.continuo_sample(self._context, *map(_argument, (logits, rows, vocab_size, tables, batch, out)))
        return out

    def progress(self) -> int:
        return int(self._library.continuo_progress(self._context))

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        program = self._recording = Program(self._library)
        try:
            out = forward(capacity)
        finally:
            self._recording = None
        counted_by = 2 if program.extent_of(out) == SAMPLES else 0

        def replay(batch: Batch) -> Tensor:
            sizes = batch.sizes
            self._library.continuo_run(self._context, program.handle, *sizes)
            if program.errors:
                raise program.errors.pop()
            return out[: sizes[counted_by]]

        return replay

    def _output(self, rows: int, width: int, extent: int) -> Tensor:
        if self._recording:
            return self._recording.new_activation(rows, width, extent)
        return torch.empty(rows, width, dtype=torch.float32)

    def _extent_of(self, x: Tensor) -> int:
        return self._recording.extent_of(x) if self._recording else TOKENS

    def _rowwise(self, op: str, out_width: int, x: Tensor, *operands: Any, out: Tensor | None = None) -> Tensor:
        extent = self._extent_of(x)
        out = self._output(len(x), out_width, extent) if out is None else out
        self._launch(op, (len(x), 0, 0), extent, x, *operands, out)
        return out

    def _launch(self, op: str, sizes: tuple[int, int, int], *operands: Any) -> None:
        program = self._recording or Program(self._library)
        for operand in operands:
            program.keep(operand)
        getattr(self._library, f"continuo_{op}")(program.handle, *map(_argument, operands))
        if not self._recording:
            self._library.continuo_run(self._context, program.handle, *sizes)


def _codes(activation: Activation | None) -> tuple[int, bool]:
    return (_FUNCTIONS[activation.function], activation.is_gated) if activation else (0, False)


def _round_up(value: int, step: int) -> int:
    return value + -value % step


def _addresses(*tensors: Tensor) -> tuple[int, ...]:
    assert all(tensor.is_contiguous() for tensor in tensors)
    return tuple(tensor.data_ptr() for tensor in tensors)


def _argument(operand: Any) -> Any:
    """An operand in the form that the C interface takes."""
    match operand:
        case Tensor():
            return _addresses(operand)[0]
        case PanelMatrix(panels, bias, outputs, inputs, code):
            return native.MatrixArgs(*_addresses(panels, bias), outputs, inputs, code)
        case MatrixGroup(matrices, size):
            return (native.MatrixArgs * size)(*map(_argument, matrices))
        case KVCache(data, kv_heads, head_dim):
            return native.CacheArgs(*_addresses(data), kv_heads, head_dim, _DTYPE_CODES[data.dtype])
        case Batch(token_rows, positions, query_starts, sample_indices, token_ids, block_tables):
            return native.BatchArgs(
                _addresses(token_rows, positions, query_starts, sample_indices, token_ids, block_tables),
                (token_ids.stride(0), block_tables.stride(0)),
            )
        case SamplingTables(rows, bias_ids, bias_values, stop_ids, mask_indices, masks):
            return native.SamplingArgs(
                _addresses(rows, bias_ids, bias_values, stop_ids, mask_indices, masks),
                (bias_ids.stride(0), stop_ids.stride(0), masks.stride(0)),
            )
    return operand
