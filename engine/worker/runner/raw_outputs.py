"""Reads the logits and last hidden states that requests ask for, and adds them to a step's result.

A step has a row of each for every token that it samples or scores, so nothing more is computed.
"""

from collections.abc import Callable
from typing import get_args

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from continuo.engine.worker.runner.host_device_copy import Array, start_download, upload
from continuo.managers.messages import NO_LOGPROBS, RawName
from continuo.managers.scheduler.step import Bools, Step, StepResult

_NAMES: tuple[RawName, ...] = get_args(RawName)


class RawOutputReader:
    """A `ModelInput`."""

    def __init__(self, num_rows: int, logit_scale: float) -> None:
        """`logit_scale` is what the model has folded into its last norm."""
        self._logit_scale = logit_scale
        self._for_output = np.zeros((num_rows, len(_NAMES)), bool)
        self._for_prompt = np.zeros((num_rows, len(_NAMES)), bool)
        self._is_any_wanted = False
        self.wanted: list[RawName] = []  # in the step that was last loaded

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            wanted = admission.sampling.raw_outputs
            if wanted or self._is_any_wanted:
                self._for_output[admission.row] = [name in wanted for name in _NAMES]
                self._for_prompt[admission.row] = [wanted.get(name) == "all" for name in _NAMES]
                self._is_any_wanted = bool(self._for_output.any())
        self.wanted = []
        if self._is_any_wanted and self._for_output[step.rows].any():
            is_wanted, _ = self._wanted_rows(step)
            self.wanted = [name for column, name in enumerate(_NAMES) if is_wanted[:, column].any()]

    def start_reading(
        self, step: Step, sources: dict[RawName, Tensor], wait_for_result: Callable[[], StepResult]
    ) -> Callable[[], StepResult]:
        """Starts to copy the wanted rows to the host. Returns a wait that also adds them to the step's result."""
        is_wanted, is_sampled = self._wanted_rows(step)
        places = np.where(is_sampled, is_sampled.cumsum(), (~is_sampled).cumsum()) - 1  # among the tokens or the scores
        downloads = []
        for name in self.wanted:
            indices = np.flatnonzero(is_wanted[:, _NAMES.index(name)])
            downloads.append((name, indices, self._start_download(name, sources[name], indices)))

        def wait() -> StepResult:
            result = wait_for_result()
            for name, indices, wait_for_rows in downloads:
                for index, row in zip(indices, wait_for_rows(), strict=True):
                    place = int(places[index])
                    field: dict[str, bytes] = {name: row.tobytes()}
                    if is_sampled[index]:
                        result.logprobs[place] = replace(result.logprobs.get(place, NO_LOGPROBS), **field)
                    elif score := result.scores[place]:
                        result.scores[place] = replace(score, **field)
            return result

        return wait

    def _wanted_rows(self, step: Step) -> tuple[Bools, Bools]:
        """Returns, for each of the step's rows of logits, which outputs are wanted there, and whether it samples."""
        counts = step.samples.astype(np.int64)
        if step.scored is not None:
            counts += step.scored
        is_sampled = np.zeros(counts.sum(), bool)
        is_sampled[counts.cumsum()[step.samples] - 1] = True  # an entry's sample follows its scores
        rows = step.rows.repeat(counts)
        return np.where(is_sampled[:, None], self._for_output[rows], self._for_prompt[rows]), is_sampled

    def _start_download(self, name: RawName, source: Tensor, indices: Array) -> Callable[[], Array]:
        rows = source.index_select(0, upload(indices, source.device)).float()  # a copy: the next pass reuses the source
        if name == "hidden_states":
            rows /= self._logit_scale
        return start_download(rows)
