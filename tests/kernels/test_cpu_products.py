"""Matrix products in each format of weights, on every instruction set that this processor has."""

import pytest
import torch
from torch.testing import assert_close

from continuo.kernels.cpu.library import supported_instruction_sets
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.layouts import LAYOUTS
from continuo.kernels.quantize import Unrounded, as_floats
from support.batches import make_batch, shuffled_tables
from support.cpu_checks import FORMATS, check_linear, packed_bytes, random_weight, unpacked


@pytest.fixture(params=supported_instruction_sets())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(isa):
    return CpuOps(torch.float32, 2, isa)


@pytest.mark.parametrize("name", FORMATS)
def test_linear_is_right_and_has_the_same_bits_in_any_batch(isa, name):
    for outputs, inputs, rows in [([1], 2, 70), ([33, 7, 7], 50, 70), ([70, 10], 2900, 290)]:
        check_linear(isa, name, outputs, inputs, rows)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_matrix_takes_no_more_memory_than_its_layout(ops, name):
    matrix = ops.pack_matrix([random_weight(name, 32, 4096)])
    most = LAYOUTS[name].bits_per_weight + (0.25 if name == "int8" else 0)  # it keeps each group's sum too
    assert 8 * packed_bytes(matrix) / (32 * 4096) <= most + 0.02


def test_the_parts_of_a_matrix_keep_their_own_formats(ops):
    parts = [random_weight(name, size, 256) for name, size in [("q4_k", 37), ("q4_k", 5), ("q6_k", 9), ("bfloat16", 3)]]
    bias = torch.randn(54)
    apart = [ops.pack_matrix([part], own) for part, own in zip(parts, bias.split([37, 5, 9, 3]), strict=True)]
    matrix = ops.pack_matrix(parts, bias)
    x = torch.randn(20, 256)
    assert len({piece.format for piece in matrix.pieces}) == 3
    assert torch.equal(ops.linear(x, matrix), torch.cat([ops.linear(x, each) for each in apart], 1))
    assert torch.equal(unpacked(ops, matrix), torch.cat([unpacked(ops, each) for each in apart]))


@pytest.mark.parametrize("zeros", [0, 0.5])
def test_a_16_bit_weight_changes_only_if_it_is_tiny_beside_its_neighbours(ops, isa, zeros):
    magnitudes = torch.logspace(-25, 30, 16).repeat_interleave(64)
    weight = (torch.randn(96, 1024) * magnitudes * (torch.rand(96, 1024) >= zeros)).bfloat16()
    matrix = ops.pack_matrix([weight])
    errors = (unpacked(ops, matrix) - weight).abs()
    assert (packed_bytes(matrix) < 0.77 * weight.nbytes) == (isa.startswith("avx512") or isa == "amx")
    largest = weight.float().abs().view(96, -1, 64).amax(2).repeat_interleave(64, 1)
    assert (errors < 2**-12 * largest).all()
    assert not errors[weight.abs() > largest / 16].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("zeros", [0, 0.001, 0.5])
def test_an_exact_matrix_loses_no_bit_and_is_smaller_where_it_can_be(ops, isa, dtype, zeros):
    is_bf16 = dtype == torch.bfloat16
    weight = torch.randn(96, 1024) * (torch.logspace(-30, 30, 16).repeat_interleave(64) if is_bf16 else 1)
    weight[torch.rand_like(weight) < zeros] = 0
    weight[0, :4] = torch.tensor([-0.0, 1e-39, -1e-38, 0])
    weight[-1, -1] = -1e-3
    weight = weight.to(dtype)
    x = torch.randn(40, 1024)
    matrix = ops.pack_matrix([weight], is_exact=True)
    wide = ops.pack_matrix([weight.float()])
    can_be_smaller = is_bf16 and isa.startswith(("avx512", "amx")) and zeros < 0.5
    assert (packed_bytes(matrix) < 0.77 * weight.nbytes) == can_be_smaller
    assert torch.equal(unpacked(ops, matrix).view(torch.int32), weight.float().view(torch.int32))
    for rows in (1, 7, 16, 40):
        assert torch.equal(ops.linear(x[:rows], matrix), ops.linear(x[:rows], wide))


def test_an_input_a_hundred_times_its_neighbours_costs_less_than_bfloat16_activations_would(ops):
    weight = torch.randn(256, 768)
    x = torch.randn(32, 768)
    weight[:, 5] /= 100
    x[:, 5] *= 100
    weight = weight.bfloat16()
    exact = x @ weight.float().T
    in_bfloat16 = x.bfloat16().float() @ weight.float().T
    assert (ops.linear(x, ops.pack_matrix([weight])) - exact).norm() < (in_bfloat16 - exact).norm() / 2


@pytest.mark.parametrize("name", ["bfloat16", "float16", "int8", "int4"])
def test_the_largest_integer_sums_do_not_overflow(ops, name):
    weight = torch.tensor([[1.0], [-1.0], [1.4], [0.7]]) * torch.ones(4, 128)
    weight[:, ::32] *= -1
    weight[3, 1:] = 0
    part = Unrounded(weight, LAYOUTS[name].bits) if name in LAYOUTS else weight.to(getattr(torch, name))
    x = torch.cat([weight, weight.abs()])
    assert_close(ops.linear(x, ops.pack_matrix([part])), x @ weight.T, atol=0, rtol=0.02)


@pytest.mark.parametrize("name", ["q8_0", "q6_k", "iq4_nl", "mxfp4"])
def test_the_largest_stored_levels_do_not_saturate(ops, name):
    part = random_weight(name, 3, 256)
    part.codes[:] = torch.tensor([[0], [7], [2**part.layout.bits - 1]])
    x = torch.tensor([[1.0], [-1.0]]) * torch.ones(2, 256)
    assert_close(ops.linear(x, ops.pack_matrix([part])), x @ part.restored().T)


@pytest.mark.parametrize("name", ["bfloat16", "int8", "int4"])
def test_products_keep_zeros_small_groups_and_failures(ops, name):
    weight = torch.randn(9, 192).bfloat16()
    x = torch.randn(5, 192)
    weight[0] = 0
    weight[1:, :64] = 0
    x[0] = 0
    x[1:, :64] *= 1e4
    x[3, 70] = torch.nan
    x[4, 70] = -torch.inf

    def packed():
        return ops.pack_matrix([Unrounded(weight, LAYOUTS[name].bits) if name in LAYOUTS else weight])

    out = ops.linear(x, packed())
    assert not out[0].any()
    assert_close(out[:3], x[:3] @ unpacked(ops, packed()).T, atol=0.3, rtol=0)
    assert not out[3:].isfinite().any()
    weight[2, 100] = torch.nan
    assert ops.linear(x[1:2], packed())[0].isfinite().tolist() == [index != 2 for index in range(9)]


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_the_search_is_as_close_as_the_references_and_beats_plain_rounding(ops, bits):
    weight = torch.randn(64, 640)
    importance = torch.randn(640).mul(2).exp()

    def error(rounded):
        return ((rounded - weight).square() * importance).sum()

    ours = error(unpacked(ops, ops.pack_matrix([Unrounded(weight, bits, importance)])))
    assert_close(ours, error(as_floats(Unrounded(weight, bits, importance))), atol=0, rtol=1e-2)
    assert ours < 0.6 * error(as_floats(Unrounded(weight, bits)))
    low, high = weight.view(-1, 32).aminmax(dim=1, keepdim=True)
    step = (high - low) / (2**bits - 1)
    plain = (((weight.view(-1, 32) - low) / step).round() * step + low).view_as(weight)
    assert (as_floats(Unrounded(weight, bits)) - weight).norm() < 0.98 * (plain - weight).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_embed_reads_the_packed_table_exactly(ops, dtype):
    table = (torch.randn(77, 21) * torch.logspace(-8, 2, 21)).to(dtype)
    ids = torch.randperm(77).int().view(7, 11)
    batch = make_batch([(row, 0, 11) for row in range(7)], shuffled_tables(1, 1), ids)
    assert torch.equal(ops.embed(ops.pack_matrix([table], is_exact=True), batch), table[ids.flatten()].float())
