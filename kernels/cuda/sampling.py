"""Sampling with no sort and no host sync, one program a row. kernels/sampling.py defines the rules."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from continuo.configs.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS
from continuo.kernels.ops import Batch
from continuo.kernels.sampling import NO_TOKEN, SAMPLE, SAMPLE_WORDS, SAMPLING_ROW, SAMPLING_ROW_WORDS, SamplingTables


def _word(name: str) -> tl.constexpr:
    layout = SAMPLE if name in (SAMPLE.names or ()) else SAMPLING_ROW
    assert layout.fields
    return tl.constexpr(layout.fields[name][1] // 4)


TEMPERATURE = _word("temperature")
TOP_K = _word("top_k")
TOP_P = _word("top_p")
MIN_P = _word("min_p")
REPETITION = _word("repetition_penalty")
PRESENCE = _word("presence_penalty")
FREQUENCY = _word("frequency_penalty")
PROMPT_LENGTH = _word("prompt_length")
MIN_LENGTH = _word("min_length")
NUM_LOGPROBS = _word("num_logprobs")
NUM_BIASED = _word("num_biased")
NUM_STOP_IDS = _word("num_stop_ids")
KEY_LOW = _word("key_low")
KEY_HIGH = _word("key_high")
TOKEN_ID = _word("token_id")
RANK = _word("rank")
LOGPROB = _word("logprob")
TOP_IDS = _word("top_ids")
TOP_LOGPROBS = _word("top_logprobs")
ROW_WORDS = tl.constexpr(SAMPLING_ROW_WORDS)
OUT_WORDS = tl.constexpr(SAMPLE_WORDS)
BIASES = tl.constexpr(MAX_LOGIT_BIASES)
STOPS = tl.constexpr(MAX_STOP_TOKEN_IDS)
FAILED = tl.constexpr(NO_TOKEN)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _real(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _is_penalised(params: tl.tensor) -> tl.tensor:
    return (_real(params + REPETITION) != 1) | (_real(params + PRESENCE) != 0) | (_real(params + FREQUENCY) != 0)


@triton.jit
def _is_adjusted(params: tl.tensor, length: tl.tensor, mask_index: tl.tensor) -> tl.tensor:
    has_bans = (mask_index >= 0) | (length < tl.load(params + MIN_LENGTH))
    asks = _is_penalised(params) | (tl.load(params + NUM_BIASED) > 0) | has_bans
    return asks & (length >= tl.load(params + PROMPT_LENGTH))


@triton.jit
def adjust(
    logits: tl.tensor,
    adjusted: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    bias_ids: tl.tensor,
    bias_values: tl.tensor,
    stop_ids: tl.tensor,
    masks: tl.tensor,
    mask_indices: tl.tensor,
    sample_indices: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    token_ids_stride: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes a float32 copy with bias, penalties and bans, for the rows that have any."""
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(sample_indices + index)
    row = tl.load(token_rows + token).to(tl.int64)
    length = tl.load(positions + token) + 1
    params = rows + row * ROW_WORDS
    mask_index = tl.load(mask_indices + index).to(tl.int64)
    if _is_adjusted(params, length, mask_index):
        logits = logits + index * VOCAB
        adjusted = adjusted + index * VOCAB
        counts = counts + index * VOCAB
        for start in range(0, VOCAB, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            words = masks + mask_index * ((VOCAB + 31) // 32) + ids // 32
            allowed = (tl.load(words, mask=ids < tl.where(mask_index < 0, 0, VOCAB), other=-1) >> (ids % 32)) & 1
            values = tl.load(logits + ids, mask=ids < VOCAB).to(tl.float32)
            tl.store(adjusted + ids, tl.where(allowed == 1, values, -INFINITY), mask=ids < VOCAB)
            tl.store(counts + ids, 0, mask=ids < VOCAB)
        tl.debug_barrier()
        entries = tl.arange(0, BIASES)
        given = entries < tl.load(params + NUM_BIASED)
        biased = adjusted + tl.load(bias_ids + row * BIASES + entries, mask=given, other=0)
        tl.atomic_add(biased, tl.load(bias_values + row * BIASES + entries, mask=given, other=0.0), mask=given)
        tl.debug_barrier()
        if _is_penalised(params):
            _penalise(adjusted, counts, params, token_ids + row * token_ids_stride, length, VOCAB, BLOCK)
        tl.debug_barrier()
        stops = tl.arange(0, STOPS)
        is_early = (mask_index < 0) & (length < tl.load(params + MIN_LENGTH))
        banned = stops < tl.where(is_early, tl.load(params + NUM_STOP_IDS), 0)
        tl.store(adjusted + tl.load(stop_ids + row * STOPS + stops, mask=banned, other=0), -INFINITY, mask=banned)


@triton.jit
def _penalise(
    logits: tl.tensor,
    counts: tl.tensor,
    params: tl.tensor,
    sequence: tl.tensor,
    length: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies the penalties. A count's lowest bit marks a prompt token, and the rest count generated ones."""
    prompt_length = tl.load(params + PROMPT_LENGTH)
    for start in range(0, length, BLOCK):
        places = start + tl.arange(0, BLOCK)
        seen = counts + tl.load(sequence + places, mask=places < length, other=0)
        tl.atomic_or(seen, 1, mask=places < prompt_length, sem="relaxed")
        tl.atomic_add(seen, 2, mask=(places >= prompt_length) & (places < length), sem="relaxed")
    tl.debug_barrier()
    repetition = _real(params + REPETITION)
    presence = _real(params + PRESENCE)
    frequency = _real(params + FREQUENCY)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        count = tl.load(counts + ids, mask=ids < VOCAB, other=0)
        logit = tl.load(logits + ids, mask=count > 0, other=0.0)
        logit = tl.where(logit > 0, logit / repetition, logit * repetition)
        logit = logit - frequency * (count >> 1).to(tl.float32) - tl.where(count > 1, presence, 0.0)
        tl.store(logits + ids, logit, mask=count > 0)


@triton.jit
def _read(
    raw: tl.tensor, adjusted: tl.tensor, num_adjusted: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Loads a block of logits. `num_adjusted` is VOCAB for a row with an adjusted copy, and otherwise 0."""
    plain = tl.load(raw + ids, mask=ids < VOCAB - num_adjusted, other=-INFINITY).to(tl.float32)
    return tl.where(ids < num_adjusted, tl.load(adjusted + ids, mask=ids < num_adjusted, other=0.0), plain)


@triton.jit
def _weigh(
    raw: tl.tensor,
    adjusted: tl.tensor,
    num_adjusted: tl.tensor,
    floor: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the weight of the logits at or above `floor`, the least of them, and the greatest below it.

    A logit weighs exp((logit - best) * sharpness), so a sharpness of 0 counts them.
    """
    weight = tl.zeros((BLOCK,), tl.float32)
    least = tl.full((BLOCK,), INFINITY, tl.float32)
    below = tl.full((BLOCK,), -INFINITY, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        values = _read(raw, adjusted, num_adjusted, start + tl.arange(0, BLOCK), VOCAB)
        kept = values >= floor
        weight += tl.where(kept, tl.exp((tl.where(kept, values, best) - best) * sharpness), 0.0)
        least = tl.minimum(least, tl.where(kept, values, INFINITY))
        below = tl.maximum(below, tl.where(kept, -INFINITY, values))
    return tl.sum(weight), tl.min(least), tl.max(below)


@triton.jit
def _floor_for(
    raw: tl.tensor,
    adjusted: tl.tensor,
    num_adjusted: tl.tensor,
    low: tl.tensor,
    best: tl.tensor,
    sharpness: tl.tensor,
    wanted: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns the greatest logit with `wanted` weight at or above it. Bounds snap to logits, so bisection is short."""
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        middle = tl.where(middle > low, middle, high)
        weight, least, below = _weigh(raw, adjusted, num_adjusted, middle, best, sharpness, VOCAB, BLOCK)
        low = tl.where(weight >= wanted, least, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(params: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    place = position.to(tl.uint32)
    low = _scramble(tl.load(params + KEY_LOW).to(tl.uint32, bitcast=True) ^ _scramble(place))
    high = _scramble(tl.load(params + KEY_HIGH).to(tl.uint32, bitcast=True) + place)
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ low) + high)
    u = ((bits >> 1).to(tl.float32) + 0.5) * 4.6566125955216364e-10  # the float32 just under 2 ** -31
    # -log(1 - u). The winners have small u, where 1 - u would round away what matters.
    series = u * (1.0 + u * (1.0 / 2 + u * (1.0 / 3 + u * (1.0 / 4 + u * (1.0 / 5)))))
    return -tl.log(tl.where(u < 0.05, series, -tl.log(1.0 - u)))


@triton.jit
def _first_of_largest(values: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, ids, VOCAB))


@triton.jit
def _next_in_order(
    raw: tl.tensor,
    adjusted: tl.tensor,
    num_adjusted: tl.tensor,
    last: tl.tensor,
    last_id: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the logit after (`last`, `last_id`), by falling value and then rising id. NaN counts as infinite."""
    lead = tl.full((BLOCK,), -INFINITY, tl.float32)
    lead_ids = tl.full((BLOCK,), VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = _read(raw, adjusted, num_adjusted, ids, VOCAB)
        values = tl.where(values == values, values, INFINITY)
        follows = ((values < last) | ((values == last) & (ids > last_id))) & (ids < VOCAB)
        leads = follows & ((values > lead) | (lead_ids == VOCAB))
        lead = tl.where(leads, values, lead)
        lead_ids = tl.where(leads, ids, lead_ids)
    value, value_id = _first_of_largest(lead, lead_ids, VOCAB)
    return value, value_id


@triton.jit
def _draw(
    raw: tl.tensor,
    adjusted: tl.tensor,
    num_adjusted: tl.tensor,
    best: tl.tensor,
    params: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    temperature = _real(params + TEMPERATURE)
    top_p = _real(params + TOP_P)
    min_p = _real(params + MIN_P)
    top_k = tl.load(params + TOP_K)
    sharpness = 1.0 / temperature
    floor = best - 64.0 * temperature - tl.abs(best) * 1e-6  # no noise can lift a logit from below this
    if (top_k > 0) & (top_k < VOCAB):
        floor = _floor_for(raw, adjusted, num_adjusted, floor, best, 0.0, top_k.to(tl.float32), VOCAB, BLOCK)
    if top_p < 1:
        total, least, _ = _weigh(raw, adjusted, num_adjusted, floor, best, sharpness, VOCAB, BLOCK)
        floor = _floor_for(raw, adjusted, num_adjusted, least, best, sharpness, top_p * total, VOCAB, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, best + temperature * tl.log(min_p))
    lead = tl.full((BLOCK,), -INFINITY, tl.float32)
    lead_ids = tl.full((BLOCK,), VOCAB, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = _read(raw, adjusted, num_adjusted, ids, VOCAB)
        scores = tl.where(values >= floor, (values - best) * sharpness + _gumbel(params, position, ids), -INFINITY)
        lead, lead_ids = tl.maximum(lead, scores), tl.where(scores > lead, ids, lead_ids)
    _, winner = _first_of_largest(lead, lead_ids, VOCAB)
    return winner


@triton.jit
def _report_logprobs(
    raw: tl.tensor, token_id: tl.tensor, count: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    unused = out.to(tl.pointer_type(tl.float32))
    best, best_id = _next_in_order(raw, unused, 0, INFINITY, -1, VOCAB, BLOCK)
    chosen = tl.load(raw + token_id).to(tl.float32)
    weights = tl.zeros((BLOCK,), tl.float32)
    ahead = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = _read(raw, unused, 0, ids, VOCAB)
        weights += tl.exp(values - best)
        ahead += ((values > chosen) | ((values == chosen) & (ids < token_id))).to(tl.int32)
    log_total = tl.log(tl.sum(weights))
    tl.store(out + RANK, tl.sum(ahead) + 1)
    tl.store(out + LOGPROB, (chosen - best - log_total).to(tl.int32, bitcast=True))
    value = best
    value_id = best_id
    for place in range(count):
        if place > 0:
            value, value_id = _next_in_order(raw, unused, 0, value, value_id, VOCAB, BLOCK)
        tl.store(out + TOP_IDS + place, value_id)
        tl.store(out + TOP_LOGPROBS + place, (value - best - log_total).to(tl.int32, bitcast=True))


@triton.jit
def pick(
    logits: tl.tensor,
    adjusted: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    mask_indices: tl.tensor,
    sample_indices: tl.tensor,
    token_rows: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    token_ids_stride: int,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    token = tl.load(sample_indices + index)
    row = tl.load(token_rows + token).to(tl.int64)
    length = tl.load(positions + token) + 1
    params = rows + row * ROW_WORDS
    num_adjusted = tl.where(_is_adjusted(params, length, tl.load(mask_indices + index)), VOCAB, 0)
    raw = logits + index * VOCAB
    adjusted = adjusted + index * VOCAB
    out = out + index * OUT_WORDS
    best, token_id = _next_in_order(raw, adjusted, num_adjusted, INFINITY, -1, VOCAB, BLOCK)
    is_finite = tl.abs(best) < INFINITY
    if length < tl.load(params + PROMPT_LENGTH):
        token_id = tl.load(token_ids + row * token_ids_stride + length)
    elif is_finite & (_real(params + TEMPERATURE) > 0):
        token_id = _draw(raw, adjusted, num_adjusted, best, params, length, VOCAB, BLOCK)
    if is_finite & (tl.load(params + NUM_LOGPROBS) >= 0):
        _report_logprobs(raw, token_id, tl.load(params + NUM_LOGPROBS), out, VOCAB, BLOCK)
    tl.store(out + TOKEN_ID, tl.where(is_finite, token_id, FAILED))
    tl.store(token_ids + row * token_ids_stride + length, tl.where(is_finite, token_id, 0))


def sample(logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
    count, vocab_size = logits.shape
    out = logits.new_zeros(count, SAMPLE_WORDS, dtype=torch.int32)
    if count:
        # Only the rows that need them are ever touched.
        adjusted, counts = (torch.empty_like(logits, dtype=dtype) for dtype in (torch.float32, torch.int32))
        places = (batch.sample_indices, batch.token_rows, batch.positions, batch.token_ids, batch.token_ids.stride(0))
        sizes = {"VOCAB": vocab_size, "BLOCK": min(4096, triton.next_power_of_2(vocab_size)), "num_warps": 16}
        lists = (tables.bias_ids, tables.bias_values, tables.stop_ids, tables.masks, tables.mask_indices)
        adjust[(count,)](logits, adjusted, counts, tables.rows, *lists, *places, **sizes)
        pick[(count,)](logits, adjusted, tables.rows, out, tables.mask_indices, *places, **sizes)
    return out
