"""Checks of the ops that only some families use, which every back end must pass.

Each takes the ops, and a function that compares their result with the reference's.
"""

import dataclasses
from functools import partial

import torch

from continuo.configs.layers import Activation, Attention
from continuo.kernels.ops import AttentionExtras, Convolution, HeadNorm, Norm, Recurrence
from continuo.kernels.reference import ReferenceOps
from support.batches import (
    ROUTINGS,
    attend,
    ints,
    make_batch,
    moved,
    on_device,
    pack_members,
    random_mixture,
    random_rope,
    shuffled_tables,
)

REFERENCE = ReferenceOps(torch.float32)
LENGTH = 100
WHOLE = [[(0, 0, LENGTH), (1, 0, 3)]]
CHUNKS = [[(0, 0, 70), (1, 0, 2)], [(0, 70, 98)], [(0, 98, 99), (1, 2, 3)], [(0, 99, 100)]]


def random(ops, *shape):
    """Returns the same values for the ops, in their type, and for the reference."""
    values = torch.randn(shape).to(ops.dtype)
    return values.to(ops.device), values.float().clone()


def elementwise(ops, compare):
    (x, plain_x), (y, plain_y), (column, plain_column) = (random(ops, 3, width) for width in (1050, 1050, 1))
    for function in ("identity", "sigmoid", "silu", "gelu_tanh"):
        compare(ops.gate(x, y, function), REFERENCE.gate(plain_x, plain_y, function))
    compare(ops.gate(x, column, "sigmoid"), REFERENCE.gate(plain_x, plain_column, "sigmoid"))
    scale = torch.tensor([0.3])
    compare(ops.add(x, y, scale.to(ops.device)), REFERENCE.add(plain_x, plain_y, scale))
    assert torch.equal(ops.add(x, None).cpu(), plain_x)
    short, plain_short = random(ops, 3, 14)
    assert torch.equal(ops.concat(x, short, 7).cpu().float(), REFERENCE.concat(plain_x, plain_short, 7))
    norm = Norm(torch.randn(1050), 1e-5, num_groups=7)
    compare(ops.norm(x, None, on_device(norm, ops.device)), REFERENCE.norm(plain_x, None, norm))


def routing(ops, compare):
    logits, plain = random(ops, 8, 12)
    for each in ROUTINGS:
        tensors = (torch.randn(12) / 3 if each.is_sigmoid else None, torch.rand(12) + 0.5)
        ours = ops.topk_router(logits, each, *on_device(tensors, ops.device)).cpu()
        torch.testing.assert_close(ours, REFERENCE.topk_router(plain, each, *tensors))
        chosen = ops.topk_router(torch.full_like(logits, torch.nan), each)[0, ::2]
        assert chosen.tolist() == [0, 1, 2]


def experts_with_biases(ops, compare, bits=None):
    x, choices, members = random_mixture(9, 3, 2, 64, 64, ops.dtype)
    biases = [torch.randn(3, 128).to(ops.dtype), torch.randn(3, 64).to(ops.dtype)]
    activation = Activation("clamped_swiglu", limit=1.0, alpha=1.7)
    ours, plain = (tuple(map(partial(pack_members, each), members, [bits] * 2, biases)) for each in (ops, REFERENCE))
    out = ops.grouped_mlp(x.to(ops.device), choices.to(ops.device), ours, activation)
    expected = REFERENCE.grouped_mlp(x.float(), choices, plain, activation)
    assert (out.cpu() - expected).norm() < (0.03 if bits else 0.01) * expected.norm()


def linear_by_head(ops, compare):
    members = [[(torch.randn(21, 40) / 6).to(ops.dtype)] for _ in range(3)]
    x, plain = random(ops, 7, 120)
    matrices = ops.pack_group(members)
    whole = ops.linear_by_head(x, matrices)
    compare(whole, REFERENCE.linear_by_head(plain, REFERENCE.pack_group(members)))
    assert torch.equal(ops.linear_by_head(x[2:3].clone(), matrices), whole[2:3])
    assert ops.linear_by_head(x[:0], matrices).shape == (0, 63)


def rope_alone(ops, compare):
    x, plain = random(ops, 4, 3 * 24)
    batch = make_batch([(0, 5, 9)], shuffled_tables(1, 16))
    rotation = random_rope(16, 10)._replace(rows=ints([7, 0, 15, 7]), query_scales=torch.rand(16) + 1)
    norm = HeadNorm(torch.rand(1, 24) + 0.5, 1e-6)
    ops.rope(x, 24, on_device(rotation, ops.device), moved(batch, ops.device), on_device(norm, ops.device))
    REFERENCE.rope(plain, 24, rotation, batch, norm)
    compare(x, plain)


def attention(ops, compare, heads=2, head_dim=16, chunks=CHUNKS, make_extras=AttentionExtras, **options):
    stored_heads = 1 if options.get("latent_dim") else 2
    qkv = torch.randn(2, LENGTH, (heads + stored_heads) * head_dim).to(ops.dtype)
    options = {"kind": Attention(head_dim**-0.5), "head_dim": head_dim, "extras": make_extras(), **options}
    rope = random_rope(LENGTH, 8)
    chunked = attend(ops, qkv, rope, 1, chunks, **options)
    compare(chunked, attend(REFERENCE, qkv.float(), rope, 1, WHOLE, **options))
    return chunked, partial(attend, ops, qkv, rope, 1, WHOLE, **options)


def image_ends():
    ends = torch.arange(1, LENGTH + 1, dtype=torch.int32)
    ends[10:60] = 60
    ends[75:98] = 98
    return AttentionExtras(visible_ends=ends)


def through_states(ops, run, size, *inputs):
    """Runs one sequence whole, and then in chunks with a snapshot and drafts. The bits must be the same."""
    cache = ops.new_state_cache(6, size)
    cache.data.fill_(torch.nan)

    def step(spans, slots):
        batch = make_batch(spans, shuffled_tables(2, 1))
        table = torch.full((len(batch.positions), 3), -1, dtype=torch.int32)
        for token, row in slots.items():
            table[token] = ints(row)
        batch = dataclasses.replace(batch, state_slots=table)
        return run(*(x[batch.positions.to(x.device)] for x in inputs), cache, moved(batch, ops.device))

    whole = step([(0, 0, 12)], {})
    if ops is REFERENCE:  # whose last bits depend on the shapes
        return whole
    first = step([(1, 0, 1), (0, 0, 7)], {4: (-1, -1, 5), 7: (-1, 0, -1)})
    drafts = step([(0, 7, 8), (0, 8, 9), (0, 9, 10)], {0: (0, 0, -1), 1: (0, 1, -1), 2: (0, 2, -1)})
    after_one_draft = step([(0, 9, 12)], {0: (1, -1, -1), 2: (-1, 1, -1)})
    assert torch.equal(torch.cat([first[1:], drafts[:2], after_one_draft]), whole)
    assert torch.equal(step([(1, 4, 12)], {0: (5, -1, -1)}), whole[4:])
    assert cache.data[3:5].isnan().all()
    return whole


def convolve(ops, compare, taps, has_bias, function):
    x, plain = random(ops, 12, 270)
    convolution = Convolution(torch.randn(taps, 270), torch.randn(270) if has_bias else None, function)

    def whole(each, inputs):
        layer = on_device(convolution, each.device)
        return through_states(each, lambda x, *rest: each.convolve(x, layer, *rest), taps * 270, inputs)

    compare(whole(ops, x), whole(REFERENCE, plain))


def recur(ops, compare, is_delta_rule, key_dim, value_dim):
    qkv, plain_qkv = random(ops, 12, 2 * key_dim + 2 * value_dim)
    steps, plain_steps = random(ops, 12, 4 if is_delta_rule else 2)
    skips = None if is_delta_rule else torch.randn(2)
    recurrence = Recurrence(1, key_dim, value_dim, -torch.rand(2), torch.tensor([-6.0, 0.5]), skips)

    def whole(each, *inputs):
        layer = on_device(recurrence, each.device)
        return through_states(each, lambda x, y, *rest: each.recur(x, y, layer, *rest), layer.state_size, *inputs)

    compare(whole(ops, qkv, steps), whole(REFERENCE, plain_qkv, plain_steps))


ATTENTION_CHECKS = {
    "latent_attention": partial(attention, heads=20, head_dim=42, latent_dim=34),
    "attention_512": partial(attention, heads=1, head_dim=512),
    "attention_with_sinks": partial(
        attention, kind=Attention(0.3, 70), make_extras=lambda: AttentionExtras(sinks=torch.tensor([2.0, -1.0]))
    ),
    "attention_in_a_short_window": partial(attention, kind=Attention(0.3, 5)),
    "attention_with_normed_values": partial(attention, norm_weights=torch.linspace(0.5, 2, 48).view(3, 16)),
    "attention_over_whole_images": partial(attention, kind=Attention(0.3, 20), make_extras=image_ends),
    "attention_both_ways_in_a_window": partial(attention, chunks=WHOLE, kind=Attention(0.3, 7, is_causal=False)),
    "attention_with_a_relative_bias": partial(
        attention,
        chunks=WHOLE,
        kind=Attention(0.3, is_causal=False),
        make_extras=lambda: AttentionExtras(relative_bias=torch.randn(2, 19)),
    ),
}
LAYER_CHECKS = {
    **{check.__name__: check for check in (elementwise, routing, experts_with_biases, linear_by_head, rope_alone)},
    "int8_experts_with_biases": partial(experts_with_biases, bits=8),
    "short_convolution": partial(convolve, taps=3, has_bias=False, function="identity"),
    "convolution": partial(convolve, taps=4, has_bias=True, function="silu"),
    "delta_rule": partial(recur, is_delta_rule=True, key_dim=128, value_dim=72),
    "mamba2": partial(recur, is_delta_rule=False, key_dim=12, value_dim=10),
}
