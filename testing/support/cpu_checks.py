"""Checks of the C++ kernels that both native and emulated tests run."""

import torch
from torch.nn import functional
from torch.testing import assert_close

from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.layouts import LAYOUTS
from continuo.kernels.quantize import Unrounded, as_floats
from support.batches import make_batch, random_levels, shuffled_tables

FLOATS = ["float32", "float16", "bfloat16"]
MOST_ROUNDING_ERROR = {"int8": 0.009, "int6": 0.02, "int5": 0.04, "int4": 0.08}
STORED = [name for name in LAYOUTS if name not in MOST_ROUNDING_ERROR]
FORMATS = [*FLOATS, *MOST_ROUNDING_ERROR, *STORED]
CACHE_DTYPES = [torch.float32, torch.int16, torch.int8]


def assert_attention_is_right(ours, expected, cache_dtype):
    """With a cache of integers, the queries and the softmax weights are words. That may cost what float16 would."""
    if cache_dtype == torch.float32:
        assert_close(ours, expected, atol=2e-5, rtol=1e-5)
    else:
        assert (ours - expected).norm() < (expected.half() - expected).norm() * 1.5


def unpacked(ops, matrix):
    ids = torch.arange(matrix.outputs).int()[None]
    return ops.embed(matrix, make_batch([(0, 0, matrix.outputs)], shuffled_tables(1, 1), ids))


def packed_bytes(matrix):
    return sum(piece.panels.nbytes for piece in matrix.pieces)


def random_weight(name, outputs, inputs):
    if name in STORED:
        return random_levels(name, outputs, inputs)
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return weight.to(getattr(torch, name)) if name in FLOATS else Unrounded(weight.bfloat16(), LAYOUTS[name].bits)


def on_the_activations_grid(name, rows, inputs):
    """Returns values that rounding to 8 bits or to bfloat16 keeps, so that a product can be checked closely."""
    least, most = (-100, 155) if name == "int8" else (-127, 127)
    levels = torch.randint(least, most + 1, (rows, inputs + -inputs % 256)).float()
    levels[:, ::32] = least
    levels[:, 1::32] = most
    span = 256 if LAYOUTS[name].block else 64
    scales = torch.exp2(torch.randint(-8, -5, (rows, levels.shape[1] // span))).repeat_interleave(span, 1)
    return (levels * scales)[:, :inputs].contiguous()


def check_linear(isa, name, outputs, inputs, rows):
    """Checks that a product is right, and that a row has the same bits in any batch and on any number of threads."""
    ops = CpuOps(torch.float32, 2, isa)
    if name in LAYOUTS and LAYOUTS[name].block:
        inputs += -inputs % LAYOUTS[name].block
    parts = [random_weight(name, size, inputs) for size in outputs]
    bias = torch.randn(sum(outputs))
    matrix = ops.pack_matrix(parts, bias)
    weight = torch.cat([(part.weight if isinstance(part, Unrounded) else as_floats(part)).float() for part in parts])
    if name in MOST_ROUNDING_ERROR:
        assert (unpacked(ops, matrix) - weight).norm() < MOST_ROUNDING_ERROR[name] * weight.norm()
        weight = unpacked(ops, matrix)
    elif name in STORED:
        assert torch.equal(unpacked(ops, matrix), weight)

    x = torch.randn(rows, inputs) if name in FLOATS else on_the_activations_grid(name, rows, inputs)
    whole = ops.linear(x, matrix)
    expected = functional.linear(x, weight, bias)
    if name in ("float16", "bfloat16"):  # x86 multiplies these as words, which must beat float16 activations
        assert (whole - expected).norm() < (functional.linear(x.half().float(), weight, bias) - expected).norm() / 2
    else:
        assert_close(whole, expected, atol=2e-5, rtol=1e-5)
    for other in (ops, CpuOps(torch.float32, 1, isa), CpuOps(torch.float32, 5, isa)):
        for count in [*range(1, 14), 16, 25, 61]:
            assert torch.equal(other.linear(x[3 : 3 + count], matrix), whole[3 : 3 + count])
