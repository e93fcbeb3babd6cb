"""The reference for the ops that mix a sequence's tokens: RoPE, attention, convolutions and recurrences."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from continuo.configs.layers import Attention
from continuo.configs.limits import blocks_for
from continuo.kernels.ops import (
    AttentionExtras,
    Batch,
    Convolution,
    HeadNorm,
    KVCache,
    Recurrence,
    Rotation,
    StateCache,
)

_L2_EPS = 1e-6


def rotate(parts: Sequence[Tensor], rotation: Rotation | None, batch: Batch, norm: HeadNorm | None) -> None:
    """Normalises and rotates in place. `parts` has the queries and any keys and values, as [tokens, heads, dim]."""
    if norm:
        for part, weight in zip(parts, norm.weights, strict=False):
            part.copy_(functional.rms_norm(part, weight.shape, weight, norm.eps))
    if rotation is None:
        return
    rows = batch.positions if rotation.rows is None else rotation.rows[: len(batch.positions)]
    cos, sin = rotation.table[rows, None].chunk(2, dim=2)
    for part in parts[:2]:
        a, b = (half[:, :, : cos.shape[2]] for half in part.chunk(2, dim=2))
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    if rotation.query_scales is not None:
        parts[0].mul_(rotation.query_scales[rows, None, None])


def attention(queries: Tensor, cache: KVCache, batch: Batch, kind: Attention, extras: AttentionExtras) -> Tensor:
    """Attends with queries of [tokens, heads, dim]."""
    outputs = []
    for start, end in pairwise(batch.query_starts.tolist()):
        positions = batch.positions[start:end]
        length = int(positions[-1]) + 1
        first = max(int(positions[0]) + 1 - kind.window, 0) if kind.window else 0
        blocks = batch.block_tables[batch.token_rows[start], : blocks_for(length)]
        stored = cache.data[blocks].flatten(0, 1)[first:length].float().permute(1, 2, 0, 3)
        stored = stored.repeat_interleave(queries.shape[1] // cache.num_kv_heads, 1)
        scores = queries[start:end].transpose(0, 1) @ stored[0].mT * kind.scale
        if kind.cap:
            scores = torch.tanh(scores / kind.cap) * kind.cap
        ahead = torch.arange(first, length) - positions[:, None]
        if extras.relative_bias is not None:
            reach = extras.relative_bias.shape[1] // 2
            scores += extras.relative_bias[:, ahead.clamp(-reach, reach) + reach]
        window = kind.window or length
        if not kind.is_causal:
            is_too_late = ahead >= window
        elif extras.visible_ends is None:
            is_too_late = ahead > 0
        else:
            is_too_late = torch.arange(first, length) >= extras.visible_ends[start:end, None]
        scores.masked_fill_(is_too_late | (ahead <= -window), -torch.inf)
        if extras.sinks is not None:
            scores = torch.cat([scores, extras.sinks[:, None, None].expand(-1, end - start, 1)], 2)
        weights = scores.softmax(2)[:, :, : length - first]
        outputs.append((weights @ stored[-1, :, :, : cache.value_dim]).transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def convolve(x: Tensor, convolution: Convolution, cache: StateCache, batch: Batch) -> Tensor:
    """Convolves, with no activation. Row i of a state holds the newest input whose position is i, modulo the taps."""
    weights = convolution.weights
    out = torch.empty_like(x)
    for token, state in _states(cache, batch):
        inputs = state.view(weights.shape)
        newest = int(batch.positions[token]) % len(weights)
        inputs[newest] = x[token]
        out[token] = (inputs.roll(-1 - newest, 0) * weights).sum(0)
    return out if convolution.bias is None else out + convolution.bias


def recur(qkv: Tensor, steps: Tensor, recurrence: Recurrence, cache: StateCache, batch: Batch) -> Tensor:
    heads = recurrence.num_heads
    key_width = recurrence.num_key_heads * recurrence.key_dim
    queries, keys = (
        torch.unflatten(part, 1, (-1, recurrence.key_dim)).repeat_interleave(heads // recurrence.num_key_heads, 1)
        for part in qkv[:, : 2 * key_width].chunk(2, dim=1)
    )
    values = torch.unflatten(qkv[:, 2 * key_width :], 1, (heads, -1))
    times = functional.softplus(steps[:, :heads] + recurrence.step_bias)
    if recurrence.skips is None:
        queries, keys = (x * (x.square().sum(2, keepdim=True) + _L2_EPS).rsqrt() for x in (queries, keys))
        queries = queries * recurrence.key_dim**-0.5
    out = torch.empty_like(values)
    for token, flat_state in _states(cache, batch):
        state = flat_state.view(heads, recurrence.key_dim, -1)
        state *= (times[token] * recurrence.decay_rates).exp()[:, None, None]
        key = keys[token, :, :, None]
        if recurrence.skips is None:
            written = steps[token, heads:, None].sigmoid() * (values[token] - (key * state).sum(1))
        else:
            written = times[token, :, None] * values[token]
        state += key * written[:, None]
        out[token] = (queries[token, :, :, None] * state).sum(1)
    if recurrence.skips is not None:
        out += recurrence.skips[:, None] * values
    return out.flatten(1)


def _states(cache: StateCache, batch: Batch) -> Iterator[tuple[int, Tensor]]:
    """Yields each token with the state before it, for the caller to update, and then stores that in its slots."""
    assert batch.state_slots is not None
    last_row = None
    state = cache.data[0]
    for token, row in enumerate(batch.token_rows.tolist()):
        read, *writes = batch.state_slots[token].tolist()
        if row != last_row:
            state = cache.data[read].clone() if read >= 0 else torch.zeros_like(state)
        last_row = row
        yield token, state
        for slot in writes:
            if slot >= 0:
                cache.data[slot] = state
