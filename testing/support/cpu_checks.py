"""Checks of the C++ kernels that both native and emulated tests run."""

import torch
from torch.nn import functional
from torch.testing import assert_close

from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.quantize import GROUP_SIZES
from support.batches import make_batch, shuffled_tables

FORMATS = [
    (torch.float32, None),
    (torch.float16, None),
    (torch.bfloat16, None),
    (torch.bfloat16, 8),
    (torch.float16, 4),
]


def unpacked(ops, matrix):
    ids = torch.arange(matrix.outputs).int()[None]
    return ops.embed(matrix, make_batch([(0, 0, matrix.outputs)], shuffled_tables(1, 1), ids))


def on_the_activations_grid(rows, inputs, bits):
    """Returns values that rounding to 8 bits leaves as they are, so that a product can be checked closely."""
    size = GROUP_SIZES[bits]
    least, most = {8: (-100, 155), 4: (-127, 127)}[bits]
    levels = torch.randint(least, most + 1, (rows, -(-inputs // size), size)).float()
    levels[:, :, 0] = least
    levels[:, :, 1:2] = most
    return (levels * (torch.rand(*levels.shape[:2], 1) + 0.5) / 100).flatten(1)[:, :inputs].contiguous()


def check_linear(isa, dtype, bits, outputs, inputs, rows):
    """Checks that a product is right, and that a row has the same bits in any batch and on any number of threads."""
    ops = CpuOps(torch.float32, 2, isa)
    parts = [(torch.randn(size, inputs) / inputs**0.5).to(dtype) for size in outputs]
    bias = torch.randn(sum(outputs))
    matrix = ops.pack_matrix(parts, bias, bits)
    weight = torch.cat(parts).float()
    x = torch.randn(rows, inputs)
    tolerance = 2e-5
    if bits:
        error = (unpacked(ops, matrix) - weight).norm() / weight.norm()
        assert error < {8: 0.009, 4: 0.08}[bits]
        weight = unpacked(ops, matrix)
        x = on_the_activations_grid(rows, inputs, bits)
    if bits == 8:
        tolerance = 2e-3  # each group's sum of weights is kept in 16 bits
    whole = ops.linear(x, matrix)
    assert_close(whole, functional.linear(x, weight, bias), atol=tolerance, rtol=1e-5)
    for other in (ops, CpuOps(torch.float32, 1, isa), CpuOps(torch.float32, 5, isa)):
        for count in [*range(1, 14), 16, 25, 61]:
            assert torch.equal(other.linear(x[3 : 3 + count], matrix), whole[3 : 3 + count])
