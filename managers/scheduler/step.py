"""The records that pass between the scheduler and the model runner."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from continuo.managers.messages import NO_EXTRAS, ModelExtras, Sampling, TokenLogprobs

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence that moves into a row, with all that the runner must know about it."""

    row: int
    token_ids: NDArray[np.int32]
    prompt_length: int
    choice_index: int
    sampling: Sampling
    extras: ModelExtras = NO_EXTRAS


@dataclass(frozen=True, slots=True)
class Step:
    """One forward pass. From `rows` on, the fields have an entry for each sequence in it."""

    admissions: tuple[Admission, ...]
    new_blocks: Ints  # [count, 3]: a row, a place in its block table, and the block
    rows: Ints
    tenancies: Ints  # tell whether a row still holds the same sequence when the result comes
    starts: Ints  # the first position to compute
    counts: Ints
    samples: NDArray[np.bool_]  # whether the step reaches the sequence's last token, and so picks another
    drafts: NDArray[np.int32] | None = None  # see drafts.py: each entry's drafted token, or -1
    scored: Ints | None = None  # see scoring.py: how many of each entry's first tokens score the token after them

    def positions(self) -> Ints:
        """Of every token in the step."""
        ends = self.counts.cumsum()
        positions: Ints = np.arange(ends[-1]) + (self.starts + self.counts - ends).repeat(self.counts)
        return positions


@dataclass(frozen=True, slots=True)
class TokenMasks:
    """The tokens that some of a step's samples may take. kernels/sampling.py has the layout."""

    indices: NDArray[np.int32]  # for each sample, its row of `bits`, or -1
    bits: NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class StepResult:
    token_ids: NDArray[np.int32]  # for each sequence that sampled; -1 if the logits were not numbers
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # by index into `token_ids`
    scores: list[TokenLogprobs | None] = field(default_factory=list)  # for each scored token; None is a failure
    vectors: NDArray[np.float32] | None = None  # see pooling.py: one for each entry, in place of tokens
