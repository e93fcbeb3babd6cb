"""Threads and weights on NUMA nodes. The nodes are made up, from this machine's own CPUs."""

import os

import psutil
import pytest
import torch

from continuo.configs.layers import Activation
from continuo.kernels.cpu import numa
from continuo.kernels.cpu.ops import CpuOps
from support.batches import pack_members, random_mixture
from support.cpu_checks import random_weight, unpacked

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture
def make_nodes(tmp_path, monkeypatch):
    def make(*nodes):
        for index, cpus in enumerate(nodes):
            (tmp_path / f"node{index}").mkdir()
            (tmp_path / f"node{index}" / "cpulist").touch()
            for cpu in cpus:
                (tmp_path / f"node{index}" / f"cpu{cpu}").touch()
        monkeypatch.setattr(numa, "_NODES", tmp_path)

    return make


@pytest.mark.parametrize(
    ("allowed", "threads", "expected"),
    [
        (range(16), 8, [range(4), range(4, 8)]),
        (range(10), 5, [range(4), range(4, 5)]),
        (range(16), 1, [range(1)]),
        (range(8, 16), 8, [range(8)]),
    ],
)
def test_threads_follow_the_cpus_that_may_be_used(make_nodes, monkeypatch, allowed, threads, expected):
    make_nodes(range(8), [], range(8, 16))  # the middle one has only memory
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(allowed))
    nodes = numa.find_nodes(threads)
    assert [node.threads for node in nodes] == expected
    assert all(bool(node.cpus) == (len(expected) > 1) for node in nodes)


@needs_two_cpus
def test_helpers_are_pinned_and_each_node_touches_its_own_share(make_nodes, monkeypatch):
    make_nodes(CPUS[:1], CPUS[1:2])
    before = {thread.id for thread in psutil.Process().threads()}
    ops = CpuOps(torch.float32, 4)
    helpers = sorted({thread.id for thread in psutil.Process().threads()} - before)
    assert sorted(map(sorted, map(os.sched_getaffinity, helpers))) == [CPUS[:1], CPUS[1:2], CPUS[1:2]]

    moves = []
    move = os.sched_setaffinity
    monkeypatch.setattr(os, "sched_setaffinity", lambda pid, cpus: moves.append(sorted(cpus)) or move(pid, cpus))
    matrix = ops.pack_matrix([torch.randn(128, 64)])
    assert [(piece.node, piece.outputs) for piece in matrix.pieces] == [(0, 64), (1, 64)]
    assert moves == [CPUS[:1], CPUS, CPUS[1:2], CPUS]


@needs_two_cpus
def test_nodes_change_no_bit(make_nodes):
    parts = [random_weight(name, size, 256) for name, size in [("int4", 70), ("q6_k", 45), ("bfloat16", 30)]]
    bias = torch.randn(145)
    x, choices, members = random_mixture(40, 5, 2, 256, 70, torch.bfloat16)

    def results():
        ops = CpuOps(torch.float32, 3)
        matrix = ops.pack_matrix(parts, bias)
        groups = tuple(pack_members(ops, group) for group in members)
        mixed = ops.grouped_mlp(x.float(), choices, groups, Activation())
        return ops.linear(x.float(), matrix), unpacked(ops, matrix), mixed

    on_one = results()
    make_nodes(CPUS[:1], CPUS[1:])
    assert all(map(torch.equal, results(), on_one))
