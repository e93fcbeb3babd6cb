"""Keeps each row's sampling parameters where the sampling op reads them, and reads its results."""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from continuo.configs.limits import MAX_LOGIT_BIASES, MAX_STOP_TOKEN_IDS
from continuo.kernels.sampling import SAMPLE, SAMPLING_ROW, SAMPLING_ROW_WORDS, SamplingTables
from continuo.managers.messages import TokenLogprobs
from continuo.managers.scheduler.step import Admission, Ints, StepResult


class Sampler:
    def __init__(self, num_rows: int, device: torch.device) -> None:
        self.tables = SamplingTables(
            rows=torch.zeros(num_rows, SAMPLING_ROW_WORDS, dtype=torch.int32, device=device),
            bias_ids=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.int32, device=device),
            bias_values=torch.zeros(num_rows, MAX_LOGIT_BIASES, dtype=torch.float32, device=device),
            stop_ids=torch.zeros(num_rows, MAX_STOP_TOKEN_IDS, dtype=torch.int32, device=device),
        )
        self._num_logprobs = np.full(num_rows, -1)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            row, sampling = admission.row, admission.sampling
            record = sampling_row(admission)
            self._num_logprobs[row] = record["num_logprobs"][0]
            self.tables.rows[row] = torch.from_numpy(record.view(np.int32))
            if biases := sampling.logit_bias:
                self.tables.bias_ids[row, : len(biases)] = torch.tensor(list(biases))
                self.tables.bias_values[row, : len(biases)] = torch.tensor(list(biases.values()))
            if sampling.min_tokens:
                self.tables.stop_ids[row, : len(sampling.stop_token_ids)] = torch.tensor(sampling.stop_token_ids)

    def read(self, samples: Tensor, rows: Ints) -> StepResult:
        records = samples.numpy().view(SAMPLE)[:, 0]
        result, wanted = StepResult(records["token_id"].tolist()), self._num_logprobs[rows]
        for index in np.flatnonzero(wanted >= 0).tolist():
            record, count = records[index], wanted[index]
            result.logprobs[index] = TokenLogprobs(
                float(record["logprob"]),
                int(record["rank"]),
                record["top_ids"][:count].tolist(),
                record["top_logprobs"][:count].tolist(),
            )
        return result


def sampling_row(admission: Admission) -> np.ndarray:
    sampling = admission.sampling
    key = hashlib.blake2b(f"{sampling.seed},{admission.choice_index}".encode(), digest_size=8).digest()
    derived = {
        "prompt_length": admission.prompt_length,
        "min_length": admission.prompt_length + sampling.min_tokens,
        "num_logprobs": -1 if sampling.logprobs is None else sampling.logprobs,
        "num_biased": len(sampling.logit_bias),
        "num_stop_ids": len(sampling.stop_token_ids),
        "key_low": int.from_bytes(key[:4], "little"),
        "key_high": int.from_bytes(key[4:], "little"),
    }
    values = (derived[name] if name in derived else getattr(sampling, name) for name in SAMPLING_ROW.names or ())
    return np.array([tuple(values)], SAMPLING_ROW)
