"""The sampling op's rules and record layouts, which every back end shares.

In order: logit_bias, the penalties, the sample's mask or else the ban on stop tokens before min_tokens,
temperature, top_k, top_p, min_p. Each filter keeps every logit at or above a floor, so ties stay together.
The draw is Gumbel-max, with noise that depends only on the row's key, the position and the token.
Logprobs come from the logits as the model gave them.

A sample inside the prompt draws nothing: its token is the prompt's next, which it thereby scores.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from continuo.configs.limits import MAX_LOGPROBS

# Both layouts are mirrored by structs in cpu/native/sampling.h.
SAMPLING_ROW = np.dtype(
    [
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("top_k", "i4"),  # 0 keeps all
        ("prompt_length", "i4"),
        ("min_length", "i4"),  # stop ids are banned while the sequence is shorter
        ("num_logprobs", "i4"),  # -1 for none
        ("num_biased", "i4"),
        ("num_stop_ids", "i4"),
        ("key_low", "u4"),
        ("key_high", "u4"),
    ]
)

SAMPLE = np.dtype(
    [
        ("token_id", "i4"),  # NO_TOKEN if the logits were not numbers
        ("rank", "i4"),  # this and what follows are set only where logprobs were asked for
        ("logprob", "f4"),
        ("top_ids", "i4", MAX_LOGPROBS),
        ("top_logprobs", "f4", MAX_LOGPROBS),
    ]
)
NO_TOKEN = -1
SAMPLING_ROW_WORDS = SAMPLING_ROW.itemsize // 4
SAMPLE_WORDS = SAMPLE.itemsize // 4


@dataclass(frozen=True, slots=True)
class SamplingTables:
    """Each running sequence's parameters, by its row, and the step's masks."""

    rows: Tensor  # int32 [rows, SAMPLING_ROW_WORDS]
    bias_ids: Tensor  # int32 [rows, most biases]
    bias_values: Tensor  # float32, likewise
    stop_ids: Tensor  # int32 [rows, most stop ids]
    mask_indices: Tensor  # int32 [at least the samples]: each one's place in `masks`, or -1
    masks: Tensor  # int32 [masks, ceil(vocabulary / 32)]: bit t % 32 of word t // 32 allows token t
