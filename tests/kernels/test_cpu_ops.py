"""Each native op against the reference, on every instruction set that this processor has."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from continuo.configs.layers import Activation, Routing
from continuo.kernels.cpu.library import EXTENSIONS, supported_instruction_sets
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.ops import Norm
from continuo.kernels.reference import ReferenceOps
from support.batches import (
    ACTIVATIONS,
    ints,
    make_batch,
    pack_members,
    random_mixture,
    shuffled_tables,
)
from support.layer_checks import LAYER_CHECKS

REFERENCE = ReferenceOps(torch.float32)


@pytest.fixture(params=[name for name in supported_instruction_sets() if name not in EXTENSIONS])
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(isa):
    return CpuOps(torch.float32, 2, isa)


@pytest.mark.parametrize("width", [3, 72, 576])
@pytest.mark.parametrize(("adds", "centres"), [(False, False), (True, False), (True, True)])
def test_norm(ops, width, adds, centres):
    residual = torch.randn(40, width) + 1
    norm = Norm(torch.randn(width), 1e-5, torch.randn(width) if centres else None)
    update = torch.randn(40, width) if adds else None
    expected_residual = residual.clone()
    assert_close(ops.norm(residual, update, norm, 0.3), REFERENCE.norm(expected_residual, update, norm, 0.3))
    assert torch.equal(residual, expected_residual)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_over_a_wide_range(ops, activation):
    x = torch.randn(30, 202) * torch.logspace(-3, 3, 30)[:, None]
    ours = ops.activate(x, activation)
    expected = REFERENCE.activate(x.double(), activation).float()
    assert_close(ours, expected, **{"atol": 1e-12, "rtol": 1e-6} if activation.function == "silu" else {})
    assert torch.equal(ops.linear(x, ops.pack_matrix([torch.eye(ours.shape[1])]), activation), ours)


def test_gather_rows_and_soft_cap(ops):
    table = torch.randn(9, 21)
    indices = ints([3, -1, 0, 8])
    into = torch.randn(4, 21)
    assert torch.equal(ops.gather_rows(table, indices), REFERENCE.gather_rows(table, indices))
    assert torch.equal(ops.gather_rows(table, indices, into.clone()), REFERENCE.gather_rows(table, indices, into))
    x = torch.randn(7, 21) * torch.logspace(-2, 4, 7)[:, None]
    assert_close(ops.soft_cap(x.clone(), 30.0), REFERENCE.soft_cap(x, 30.0))
    assert ops.soft_cap(x.fill_(torch.nan), 30.0).isnan().all()


def test_tied_logits_go_to_the_first_experts(ops):
    logits = torch.randn(20, 11).round()
    assert_close(ops.topk_router(logits, Routing(3)), REFERENCE.topk_router(logits, Routing(3)))


@pytest.mark.parametrize("name", LAYER_CHECKS)
def test_a_layers_op_matches_the_reference(ops, name):
    LAYER_CHECKS[name](ops, partial(assert_close, atol=2e-5, rtol=1e-5))


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, None), (torch.bfloat16, None), (torch.float16, 8)])
def test_a_mixture_is_right_and_has_the_same_bits_in_any_batch(ops, isa, dtype, bits):
    x, choices, members = random_mixture(300, 5, 3, 70, 45, dtype)
    x = x.float()
    groups, plain = (tuple(pack_members(backend, group, bits) for group in members) for backend in (ops, REFERENCE))
    whole = ops.grouped_mlp(x, choices, groups, Activation())
    expected = REFERENCE.grouped_mlp(x, choices, plain, Activation())
    assert (whole - expected).norm() < (0.03 if bits else 1e-6 if dtype == torch.float32 else 2**-12) * expected.norm()
    for other in (ops, CpuOps(torch.float32, 1, isa)):
        for rows in (0, 1, 2, 17):
            assert torch.equal(
                other.grouped_mlp(x[3 : 3 + rows], choices[3 : 3 + rows], groups, Activation()), whole[3 : 3 + rows]
            )
    assert_close(ops.grouped_mlp(x, choices, groups, Activation(), into=x.clone()), x + whole)


def test_only_the_chosen_experts_are_read(ops):
    x, _, members = random_mixture(2, 3, 1, 32, 32)
    for first_or_second in members:
        first_or_second[0][0].fill_(torch.nan)
    out = ops.grouped_mlp(x, torch.tensor([[1.0, 1], [0, 0]]), tuple(map(ops.pack_group, members)), Activation())
    assert out[0].isfinite().all()
    assert not out[1].any()


def test_a_recording_replays_any_smaller_batch_with_one_native_call(ops):
    table = ops.pack_matrix([torch.randn(40, 40)])
    norm = ops.pack_vector(torch.randn(40))
    calls = []

    def forward(batch):
        calls.append(batch)
        residual = ops.embed(table, batch)
        update = None
        for _ in range(3):
            update = ops.linear(ops.norm(residual, update, Norm(norm, 1e-5)), table)
        return ops.linear(ops.select_sampled(update, batch), table)

    capacity = make_batch([(0, 0, 9), (1, 0, 5), (2, 0, 20)], shuffled_tables(1, 1), torch.randint(40, (3, 20)).int())
    replay = ops.record(forward, capacity)
    batches = [capacity.head(*sizes) for sizes in [(34, 3, 3), (9, 1, 1), (14, 2, 0), (14, 2, 2)]]
    replayed = [replay(batch).clone() for batch in batches]
    assert len(calls) == 1
    assert all(torch.equal(result, forward(batch)) for result, batch in zip(replayed, batches, strict=True))


@pytest.mark.parametrize("threads", [1, 3])
def test_work_beside_a_pass_is_done_once_during_it_and_changes_no_result(threads):
    ops = CpuOps(threads=threads, cache_dtype=torch.float32)
    table = ops.pack_matrix([torch.randn(400, 400)])
    batch = make_batch([(0, 0, 20)], shuffled_tables(1, 1), torch.randint(40, (1, 20)).int())
    replay = ops.record(lambda batch: ops.linear(ops.embed(table, batch), table), batch)
    expected = replay(batch).clone()
    done = []
    for turn in range(200):
        result = ops.beside_next_pass(lambda: done.append(None) or len(done))
        assert torch.equal(replay(batch), expected)
        assert len(done) == turn + 1 == result()
    failing = ops.beside_next_pass(lambda: 1 / 0)
    replay(batch)
    with pytest.raises(ZeroDivisionError):
        failing()
    assert ops.beside_next_pass(lambda: "with no pass")() == "with no pass"
