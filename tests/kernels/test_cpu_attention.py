"""Attention over each type of cache, on every instruction set that this processor has."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

from continuo.configs.layers import Attention
from continuo.kernels.cpu.library import EXTENSIONS, supported_instruction_sets
from continuo.kernels.cpu.ops import CpuOps
from continuo.kernels.reference import ReferenceOps, rounded_to_8_bits
from support.batches import PLAIN, attend, make_batch, random_rope, shuffled_tables
from support.cpu_checks import CACHE_DTYPES, assert_attention_is_right
from support.layer_checks import ATTENTION_CHECKS


@pytest.fixture(params=[name for name in supported_instruction_sets() if name not in EXTENSIONS])
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.mark.parametrize(("cache_dtype", "tolerance"), [(torch.float32, 2e-5), (torch.int16, 2e-3), (torch.int8, 0.2)])
@pytest.mark.parametrize("name", ATTENTION_CHECKS)
def test_a_kind_of_attention_is_right_and_has_the_same_bits_in_any_chunks(isa, name, cache_dtype, tolerance):
    compare = partial(assert_close, atol=tolerance, rtol=1e-5)  # the reference's cache is not rounded
    chunked, run_whole = ATTENTION_CHECKS[name](CpuOps(cache_dtype, 2, isa), compare)
    assert torch.equal(chunked, run_whole())


def test_attention_both_ways(isa):
    qkv = torch.randn(3, 300, 4 * 16)
    arguments = (random_rope(300, 16), 1, [[(0, 0, 17), (1, 0, 300), (2, 0, 1)]])
    backends = (CpuOps(torch.float32, 2, isa), ReferenceOps(torch.float32))
    assert_close(*(attend(ops, qkv, *arguments, kind=Attention(0.2, is_causal=False)) for ops in backends))


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "kind"),
    [
        (9, 3, 64, PLAIN),
        (2, 2, 10, PLAIN),
        (14, 1, 80, PLAIN),
        (4, 2, 128, PLAIN),
        (1, 1, 16, Attention(0.5, 3, 2.0)),
        (3, 1, 16, Attention(0.2, 260)),
    ],
)
def test_attention_is_right_and_has_the_same_bits_in_any_chunks(isa, cache_dtype, heads, kv_heads, head_dim, kind):
    qkv = torch.randn(3, 530, (heads + 2 * kv_heads) * head_dim)
    rope = random_rope(530, head_dim)
    whole = [[(0, 0, 530), (1, 0, 17), (2, 0, 1)]]
    chunked = [
        [(1, 0, 16), (0, 0, 253)],
        *([(0, p, p + 1)] for p in range(253, 259)),
        [(2, 0, 1), (0, 259, 529), (1, 16, 17)],
        [(0, 529, 530)],
    ]
    ours = attend(CpuOps(cache_dtype, 1, isa), qkv, rope, kv_heads, whole, kind=kind)
    expected = attend(ReferenceOps(cache_dtype), qkv, rope, kv_heads, whole, kind=kind)
    assert_attention_is_right(ours, expected, cache_dtype)
    assert torch.equal(ours, attend(CpuOps(cache_dtype, 3, isa), qkv, rope, kv_heads, chunked, kind=kind))


@pytest.mark.parametrize("cache_dtype", CACHE_DTYPES)
@pytest.mark.parametrize("kind", [PLAIN, Attention(0.2, 400)], ids=["whole", "window"])
def test_sequences_that_share_blocks_get_the_bits_that_they_would_alone(isa, cache_dtype, kind):
    ops = CpuOps(cache_dtype, 3, isa)
    lengths = [700, 513, 600, 512, 300, 690, 257, 20]
    shared_blocks = [0, 32, 35, 31, 16, 40, 16, 1]  # with the first sequence
    tables = shuffled_tables(len(lengths), 700)
    cache = ops.new_kv_cache(tables.numel(), 2, 16)
    for row, (length, blocks) in enumerate(zip(lengths, shared_blocks, strict=True)):
        tables[row, :blocks] = tables[0, :blocks]
        ops.write_cache(torch.randn(length - 16 * blocks, 64), cache, make_batch([(row, 16 * blocks, length)], tables))
    spans = [(row, length - 1 - row % 3, length) for row, length in enumerate(lengths)]
    queries = [torch.randn(end - start, 6 * 16) for _, start, end in spans]
    together = ops.attention(torch.cat(queries), 6, cache, make_batch(spans, tables), kind)
    alone = [
        CpuOps(cache_dtype, 1, isa).attention(own, 6, cache, make_batch([span], tables), kind)
        for own, span in zip(queries, spans, strict=True)
    ]
    assert torch.equal(together, torch.cat(alone))


def stored_values(ops, values):
    """Attends to one token, which gives its value as the cache holds it."""
    width = values.shape[-1]
    return attend(ops, torch.cat([torch.zeros(1, 1, 2 * width), values], 2), random_rope(1, width), 1, [[(0, 0, 1)]])


@pytest.mark.parametrize("magnitude", [0.0, 1e-20, 1.0, 1e7, 1e30])
def test_a_cache_of_integers_keeps_its_precision_at_any_magnitude(isa, magnitude):
    values = torch.randn(1, 1, 256) * magnitude
    half_a_level = values.abs().max().item() * 2**-14 * 1.02
    assert_close(stored_values(CpuOps(torch.int16, 1, isa), values), values[0], atol=half_a_level, rtol=0)
    assert_close(stored_values(CpuOps(torch.int8, 1, isa), values), rounded_to_8_bits(values[0]), atol=0, rtol=1e-6)


@pytest.mark.parametrize("cache_dtype", [torch.int16, torch.int8])
def test_the_largest_sums_do_not_overflow_and_a_failure_shows(isa, cache_dtype):
    qkv = torch.ones(1, 600, 3 * 128)
    arguments = (None, 1, [[(0, 0, 599)], [(0, 599, 600)]])
    assert_close(attend(CpuOps(cache_dtype, 2, isa), qkv, *arguments, head_dim=128), qkv[0, :, :128], atol=0.01, rtol=0)
    for column in (5, 128 + 5, 256 + 5):
        spoiled = qkv.clone()
        spoiled[0, 599, column] = torch.nan
        assert attend(CpuOps(cache_dtype, 2, isa), spoiled, *arguments, head_dim=128)[599].isnan().all()
