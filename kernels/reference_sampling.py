"""The sampling rules written for clarity: one row at a time, with a full sort."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from continuo.kernels.ops import Batch
from continuo.kernels.sampling import NO_TOKEN, SAMPLE, SAMPLE_WORDS, SAMPLING_ROW, SamplingTables

Array = NDArray[Any]


def sample_rows(logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
    samples = np.zeros(len(logits), SAMPLE)
    places = zip(batch.sample_indices.tolist(), tables.mask_indices.tolist(), strict=False)
    for sample, raw, (token, mask) in zip(samples, logits.float().numpy(), places, strict=True):
        row = int(batch.token_rows[token])
        length = int(batch.positions[token]) + 1
        params = tables.rows[row].numpy().view(SAMPLING_ROW)[0]
        is_in_prompt = length < params["prompt_length"]
        adjusted = (
            raw if is_in_prompt else _adjusted(raw, params, tables, row, mask, batch.token_ids[row, :length].numpy())
        )
        if not np.isfinite(adjusted.max()):
            sample["token_id"] = NO_TOKEN
        else:
            if is_in_prompt:
                sample["token_id"] = int(batch.token_ids[row, length])
            else:
                sample["token_id"] = _draw(adjusted, params, length) if params["temperature"] else adjusted.argmax()
            if params["num_logprobs"] >= 0:
                _report_logprobs(raw, params["num_logprobs"], sample)
        batch.token_ids[row, length] = max(int(sample["token_id"]), 0)
    return torch.from_numpy(samples.view(np.int32).reshape(-1, SAMPLE_WORDS))


def _adjusted(raw: Array, params: np.void, tables: SamplingTables, row: int, mask: int, sequence: Array) -> Array:
    logits: Array = raw.copy()
    biased = params["num_biased"]
    logits[tables.bias_ids[row, :biased].numpy()] += tables.bias_values[row, :biased].numpy()
    seen = logits[sequence]
    penalty = params["repetition_penalty"]
    logits[sequence] = np.where(seen > 0, seen / penalty, seen * penalty)
    counts = np.bincount(sequence[params["prompt_length"] :], minlength=len(logits)).astype(np.float32)
    logits -= params["frequency_penalty"] * counts
    logits -= params["presence_penalty"] * (counts > 0)
    if mask >= 0:
        allowed = np.unpackbits(tables.masks[mask].numpy().view(np.uint8), count=len(logits), bitorder="little")
        logits[allowed == 0] = -np.inf
    elif len(sequence) < params["min_length"]:
        logits[tables.stop_ids[row, : params["num_stop_ids"]].numpy()] = -np.inf
    return logits


def _draw(logits: Array, params: np.void, position: int) -> int:
    scaled = (logits.astype(np.float64) - logits.max()) / params["temperature"]
    ranked = np.sort(scaled)[::-1]
    if 0 < params["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[params["top_k"] - 1]]
    floor = ranked[-1]
    if params["top_p"] < 1:
        mass = np.exp(ranked).cumsum()
        floor = ranked[np.searchsorted(mass, params["top_p"] * mass[-1])]
    if params["min_p"] > 0:
        floor = max(floor, np.log(params["min_p"]))
    gumbel = -np.log(-np.log1p(-_uniform_noise(params, position, len(logits))))
    return int(np.where(scaled >= floor, scaled + gumbel, -np.inf).argmax())


def _scramble(x: Array) -> Array:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ x >> 16)


def _uniform_noise(params: np.void, position: int, vocab_size: int) -> Array:
    place = np.array([position], np.uint32)
    low = _scramble(params["key_low"] ^ _scramble(place))
    high = _scramble(params["key_high"] + place)
    bits = _scramble(_scramble(np.arange(vocab_size, dtype=np.uint32) ^ low) + high)
    scale = np.nextafter(np.float32(2**-31), np.float32(0))  # the result stays inside (0, 1)
    return np.asarray(((bits >> 1).astype(np.float32) + np.float32(0.5)) * scale, np.float64)


def _report_logprobs(raw: Array, count: int, sample: np.void) -> None:
    logprobs = torch.tensor(raw, dtype=torch.float64).log_softmax(0).numpy()
    order = np.argsort(-raw, kind="stable")
    sample["logprob"] = logprobs[sample["token_id"]]
    sample["rank"] = np.flatnonzero(order == sample["token_id"])[0] + 1
    sample["top_ids"][:count] = order[:count]
    sample["top_logprobs"][:count] = logprobs[order[:count]]
