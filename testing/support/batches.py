"""Inputs for testing ops on their own."""

import numpy as np
import torch

from continuo.configs.layers import Activation, Attention, Routing
from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.engine.worker.runner.sampler import Sampler
from continuo.kernels.layouts import E4M3, LAYOUTS, NUMBER_DTYPES, Quantized
from continuo.kernels.ops import NO_EXTRAS, AttentionExtras, Batch, HeadNorm, Rotation
from continuo.kernels.quantize import Unrounded
from continuo.kernels.sampling import SAMPLE
from continuo.managers.messages import Sampling
from continuo.managers.scheduler.step import Admission, TokenMasks

PLAIN = Attention(0.2)
ACTIVATIONS = [Activation(), Activation("gelu_tanh"), Activation("gelu_tanh", False), Activation("gelu", False)]
ACTIVATIONS += [Activation("relu2", False), Activation("identity"), Activation("clamped_swiglu", limit=7.0, alpha=1.7)]
ROUTINGS = [Routing(3), Routing(3, renormalizes=False), Routing(3, is_sigmoid=True, scale=2.5)]
ROUTINGS += [Routing(3, renormalizes=False, is_sigmoid=True, num_groups=4, top_groups=2)]


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def on_device(value, device):
    """Moves a tensor, or those in a tuple of any kind."""
    if isinstance(value, tuple):
        members = [on_device(member, device) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else tuple(members)
    return value.to(device) if isinstance(value, torch.Tensor) else value


def moved(batch, device):
    return Batch(*(on_device(getattr(batch, name), device) for name in Batch.__slots__))


def shuffled_tables(rows, length):
    order = torch.randperm(rows * blocks_for(length), generator=torch.Generator().manual_seed(0))
    return order.view(rows, -1).int()


def make_batch(spans, block_tables, token_ids=None):
    """Returns a batch with a sequence for each (row, first position, end) in `spans`. Its last token is sampled."""
    ends = np.cumsum([end - start for _, start, end in spans])
    return Batch(
        token_rows=ints(row for row, start, end in spans for _ in range(start, end)),
        positions=ints(position for _, start, end in spans for position in range(start, end)),
        query_starts=ints([0, *ends]),
        sample_indices=ints(ends - 1),
        token_ids=torch.zeros(1, 1, dtype=torch.int32) if token_ids is None else token_ids,
        block_tables=block_tables,
    )


def sample(ops, logits, sequence=(0,), prompt_length=1, seeds=None, allowed=None, following=-5, **params):
    """Samples each row of `logits` after the same `sequence`, with its own seed. Returns the records.

    `allowed` has, for each row, a list of tokens or None. `following` is what the row holds after `sequence`.
    """
    rows = len(logits)
    length = len(sequence)
    sampler = Sampler(rows, rows, ops.device)
    samplings = [Sampling(seed=seed, max_tokens=1, **params) for seed in seeds or range(rows)]
    sampler.admit(
        [Admission(row, np.array(sequence), prompt_length, 0, sampling) for row, sampling in enumerate(samplings)]
    )
    token_ids = ints([*sequence, following]).repeat(rows, 1)
    batch = make_batch([(row, length - 1, length) for row in range(rows)], shuffled_tables(1, 1), token_ids)
    batch = moved(batch, ops.device)
    tables = sampler.tables_with(allowed and token_masks(allowed, logits.shape[1]))
    records = ops.sample(logits.to(ops.device, copy=True), tables, batch).cpu().numpy().view(SAMPLE)[:, 0]
    assert batch.token_ids[:, -1].tolist() == records["token_id"].clip(0).tolist()
    return records


def token_masks(allowed, vocab_size):
    flags = np.array([np.isin(np.arange(vocab_size + -vocab_size % 32), ids or []) for ids in reversed(allowed)])
    indices = [-1 if ids is None else len(allowed) - 1 - row for row, ids in enumerate(allowed)]
    return TokenMasks(np.array(indices, np.int32), np.packbits(flags, axis=1, bitorder="little").view(np.int32))


def check_masks_and_scores(ops, reference, logits):
    """Checks masked sampling and prompt scores against the reference. `logits` has three rows."""
    last = logits.shape[1] - 1
    allowed = [[0, 31, 32, last], None, [token for token in range(last) if token != logits[2].argmax()]]
    bans = {"min_tokens": 5, "stop_token_ids": (0, 31, 32, last), "logit_bias": {7: 100.0}, "repetition_penalty": 1.5}
    cases = [{"allowed": allowed, "temperature": 0}, {"allowed": allowed, "top_k": 9, **bans}]
    for case in (*cases, {"prompt_length": 2, "following": 31, **bans}):
        ours, expected = (sample(backend, logits, logprobs=2, **case) for backend in (ops, reference))
        for field in ("token_id", "rank", "top_ids"):
            assert ours[field].tolist() == expected[field].tolist(), f"{field} with {case}"
        assert ours["token_id"][0] in allowed[0]
        wanted = logits.float().log_softmax(1)[range(3), ours["token_id"].tolist()]
        np.testing.assert_allclose(ours["logprob"], wanted, atol=1e-4)
    assert ours["token_id"].tolist() == [31] * 3


def random_rope(length, rotary_dim):
    angles = torch.randn(length, rotary_dim // 2)
    return Rotation(torch.cat([angles.cos(), angles.sin()], 1))


def attend(
    ops, qkv, rope, kv_heads, chunks, norm_weights=None, kind=PLAIN, head_dim=None, latent_dim=0, extras=NO_EXTRAS
):
    """Runs `qkv` [rows, length, width] through the cache in `chunks` of spans; returns the output by position.

    Any `extras.visible_ends` is by position.
    """
    rows, length, width = qkv.shape
    tables = shuffled_tables(rows, length)
    cache = ops.new_kv_cache(tables.numel(), kv_heads, head_dim or rope.table.shape[1], latent_dim)
    heads = width // cache.head_dim - kv_heads - cache.num_value_heads
    stale = cache.data.view(torch.uint8).fill_(255)  # NaN in every type: what an earlier request left must not matter
    norm = None if norm_weights is None else HeadNorm(ops.pack_vector(norm_weights), 1e-6)
    outputs = {}
    for spans in chunks:
        for row, start, _ in spans[:1] if kind.window and kind.is_causal else ():  # nor what a window has passed
            stale[tables[row, : max(start + 1 - kind.window, 0) // BLOCK_SIZE].long()] = 255
        batch = make_batch(spans, tables)
        places = zip(batch.token_rows.tolist(), batch.positions.tolist(), strict=True)
        x = qkv[batch.token_rows, batch.positions].to(ops.device)
        ends = None if extras.visible_ends is None else extras.visible_ends[batch.positions]
        by_token = on_device(AttentionExtras(*extras[:2], ends), ops.device)
        batch = moved(batch, ops.device)
        ops.rope_and_cache(x, on_device(rope, ops.device), cache, batch, norm)
        outputs |= dict(zip(places, ops.attention(x, heads, cache, batch, kind, by_token).cpu(), strict=True))
    return torch.stack([outputs[place] for place in sorted(outputs)])


def random_mixture(tokens, experts, count, width, inner, dtype=torch.float32):
    """Returns activations, choices of which a few have no weight, and each expert's two matrices."""
    chosen = torch.rand(tokens, experts).argsort(1)[:, :count]
    weights = torch.rand(tokens, count) * (torch.rand(tokens, count) > 0.1)
    weights[:, 0] += 0.1
    first = [[(torch.randn(inner, width) / width**0.5).to(dtype) for _ in "gu"] for _ in range(experts)]
    second = [[(torch.randn(width, inner) / inner**0.5).to(dtype)] for _ in range(experts)]
    return torch.randn(tokens, width).to(dtype), torch.stack([chosen, weights], 2).flatten(1), (first, second)


def random_levels(name, outputs, inputs):
    """Returns a matrix in that layout, with every kind of code and scale, and weights of about 1 / sqrt(inputs)."""
    layout = LAYOUTS[name]
    groups = -(-inputs // layout.group)
    codes = torch.randint(2**layout.bits, (outputs, groups * layout.group), dtype=torch.uint8)
    codes[(codes & 0x7F == 0x7F) & (layout.values is E4M3)] = 1  # in place of NaN
    unit = 1 / inputs**0.5 / max(layout.values[:127] or [2 ** (layout.bits - 1)])
    most = 2 ** (layout.scale_bits or 8)

    def numbers(kind):
        if kind in ("float32", "float16"):
            return (torch.randn(outputs, groups) * unit).to(NUMBER_DTYPES[kind])
        low, high = {"unsigned": (0, most), "signed": (-most // 2, most // 2), "e8m0": (119, 123), "e4m3": (0, 127)}[
            kind
        ]
        return torch.randint(low, high, (outputs, groups), dtype=NUMBER_DTYPES[kind])

    def by_block():
        values = (torch.rand(outputs, inputs // layout.block if layout.block else 1) + 0.5) * unit / most
        return values.half() if layout.block else values

    has_blocks = layout.block is not None
    return Quantized(
        layout,
        inputs,
        codes,
        numbers(layout.scale),
        numbers(layout.offset) if layout.offset else None,
        by_block() if has_blocks else None,
        by_block() if has_blocks and layout.offset else None,
    )


def to_round(parts, bits):
    """Marks the parts to be rounded to `bits`, unless that is None."""
    return [Unrounded(part, bits) if bits else part for part in parts]


def pack_members(ops, members, bits=None, biases=None):
    return ops.pack_group([to_round(parts, bits) for parts in members], biases)
