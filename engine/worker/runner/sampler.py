"""Keeps each row's sampling parameters where the sampling op reads them, and reads its results."""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from continuo.configs.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS
from continuo.engine.worker.runner.host_device_copy import Array, copy_to, scatter_rows, start_download, upload
from continuo.kernels.sampling import SAMPLE, SAMPLING_ROW, SAMPLING_ROW_WORDS, SamplingTables
from continuo.managers.messages import Sampling, TokenLogprobs
from continuo.managers.scheduler.step import Admission, Step, StepResult, TokenMasks


class Sampler:
    def __init__(self, num_rows: int, max_samples: int, device: torch.device) -> None:
        self._tables = SamplingTables(
            rows=torch.zeros(num_rows, SAMPLING_ROW_WORDS, dtype=torch.int32, device=device),
            bias_ids=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.int32, device=device),
            bias_values=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.float32, device=device),
            stop_ids=torch.zeros(num_rows, MAX_STOP_TOKEN_IDS, dtype=torch.int32, device=device),
            mask_indices=torch.full((max_samples,), -1, dtype=torch.int32, device=device),
            masks=torch.zeros(1, 1, dtype=torch.int32, device=device),
        )
        self._num_logprobs = np.full((num_rows, 2), -1)  # for each row's output and prompt; -1 asks for none

    def admit(self, admissions: Sequence[Admission]) -> None:
        """Copies new sequences' parameters into their rows of the tables."""
        if not admissions:
            return
        rows = np.array([admission.row for admission in admissions])
        records = np.array([_sampling_row(admission) for admission in admissions], SAMPLING_ROW)
        self._num_logprobs[rows] = [_logprobs_wanted(admission.sampling) for admission in admissions]
        scatter_rows(self._tables.rows, rows, records.view(np.int32).reshape(len(rows), -1))
        for admission in admissions:
            row = admission.row
            sampling = admission.sampling
            if biases := sampling.logit_bias:
                copy_to(self._tables.bias_ids[row, : len(biases)], np.array(list(biases), np.int32))
                copy_to(self._tables.bias_values[row, : len(biases)], np.array(list(biases.values()), np.float32))
            stop_ids = sampling.stop_token_ids
            if sampling.min_tokens and stop_ids:  # the op bans them until then
                copy_to(self._tables.stop_ids[row, : len(stop_ids)], np.array(stop_ids, np.int32))

    def tables_with(self, masks: TokenMasks | None) -> SamplingTables:
        """Returns the sampling op's tables for a step with these masks."""
        if masks is None:
            return self._tables
        device = self._tables.rows.device
        indices = upload(masks.indices, device)
        bits = upload(masks.bits, device)
        return dataclasses.replace(self._tables, mask_indices=indices, masks=bits)

    def start_reading(self, samples: Tensor, step: Step) -> Callable[[], StepResult]:
        """Starts to copy the sampling op's output to the host. Returns a function that waits for the result."""
        num_logprobs = self._num_logprobs[step.rows]  # copied now: the next step may give these rows to others
        wait = start_download(samples)
        return lambda: _step_result(wait().view(SAMPLE)[:, 0], step, num_logprobs)


def _step_result(records: Array, step: Step, num_logprobs: Array) -> StepResult:
    """Returns a step's result, from the sampling op's record for each row of logits."""
    scores: list[TokenLogprobs | None] = []
    if step.scored is not None:
        sampled = (step.scored + step.samples).cumsum()[step.samples] - 1  # an entry's sample follows its scores
        scored = zip(np.delete(records, sampled), num_logprobs[:, 1].repeat(step.scored), strict=True)
        scores = [None if record["token_id"] < 0 else _logprobs(record, count) for record, count in scored]
        records = records[sampled]
    counts = num_logprobs[step.samples, 0]
    logprobs = {index: _logprobs(records[index], counts[index]) for index in np.flatnonzero(counts >= 0).tolist()}
    return StepResult(records["token_id"], logprobs, scores)


def _logprobs(record: np.void, count: int) -> TokenLogprobs:
    top_ids = record["top_ids"][:count].tolist()
    top_logprobs = record["top_logprobs"][:count].tolist()
    return TokenLogprobs(float(record["logprob"]), int(record["rank"]), top_ids, top_logprobs)


def _logprobs_wanted(sampling: Sampling) -> list[int]:
    return [-1 if count is None else count for count in (sampling.logprobs, sampling.prompt_logprobs)]


def _sampling_row(admission: Admission) -> tuple[float, ...]:
    """Returns a sequence's values for the fields of `SAMPLING_ROW`."""
    sampling = admission.sampling
    key = hashlib.blake2b(f"{sampling.seed},{admission.choice_index}".encode(), digest_size=8).digest()
    derived = {
        "prompt_length": admission.prompt_length,
        "min_length": admission.prompt_length + sampling.min_tokens,
        "num_logprobs": max(_logprobs_wanted(sampling)),
        "num_biased": len(sampling.logit_bias),
        "num_stop_ids": len(sampling.stop_token_ids),
        "key_low": int.from_bytes(key[:4], "little"),
        "key_high": int.from_bytes(key[4:], "little"),
    }
    return tuple(derived[name] if name in derived else getattr(sampling, name) for name in SAMPLING_ROW.names or ())
