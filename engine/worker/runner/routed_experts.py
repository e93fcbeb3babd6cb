"""Keeps each token's experts in a table laid out like the KV cache, so that a cache hit finds them too.

They leave with the sampled tokens: the first takes its prompt's, and each later one those of the token before it.
So whatever drops or repeats a token, such as a stop string, a wrong draft or a restart, does the same to them.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import ModelConfig
from continuo.engine.models.model import ModelState, Routes
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import start_download
from continuo.managers.messages import TokenLogprobs
from continuo.managers.scheduler.step import Ints, Step, StepResult

_UNSCORED = TokenLogprobs(0.0, 0, [], [])


def new_route_table(shape: ModelConfig, num_blocks: int) -> NDArray[np.uint16]:
    return np.zeros((num_blocks * BLOCK_SIZE, *shape.routes_shape), np.uint16)


class RoutedExpertsRecorder:
    def __init__(self, state: ModelState, capacity: Capacity, device: torch.device, table: NDArray[np.uint16]) -> None:
        choices = torch.zeros(table.shape[1], capacity.max_tokens, 2 * table.shape[2], device=device)
        state.routes = Routes(choices, torch.arange(capacity.max_tokens, dtype=torch.int32, device=device))
        self._experts, self._table = choices[:, :, ::2].transpose(0, 1), table
        self._blocks = np.zeros((capacity.num_rows, blocks_for(capacity.max_model_len)), np.int64)
        self._is_asked = np.zeros(capacity.num_rows, bool)
        self._first_end = np.zeros(capacity.num_rows, np.int64)  # how far a row has computed when its prompt's leave

    def load(self, step: Step) -> None:
        for own in step.admissions:
            self._is_asked[own.row] = own.sampling.routed_experts is not None
            self._first_end[own.row] = own.prompt_length - (own.sampling.max_tokens == 0)
        rows, places, blocks = step.new_blocks.T
        self._blocks[rows, places] = blocks

    def start_reading(self, step: Step, wait_for_result: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Results must be waited for in the order of their steps."""
        written = self._slots(step.rows.repeat(step.counts), step.positions())
        wait = start_download(self._experts[: len(written)].to(torch.int16))
        ends, draws, drawn, scored = step.starts + step.counts, step.samples.cumsum(), {}, {}
        is_first = ends == self._first_end[step.rows]
        for at in np.flatnonzero(self._is_asked[step.rows] & (step.samples | is_first)).tolist():
            slots = self._slots(step.rows[at], np.arange(0 if is_first[at] else ends[at] - 1, ends[at]))
            if step.samples[at]:
                drawn[int(draws[at]) - 1] = slots
            elif step.scored is not None and step.scored[at]:  # no token will come, so the last score takes them
                scored[int(step.scored[: at + 1].sum()) - 1] = slots

        def finish() -> StepResult:
            result, self._table[written] = wait_for_result(), wait()
            for index, slots in drawn.items():
                carrier = result.logprobs.get(index, _UNSCORED)
                result.logprobs[index] = replace(carrier, experts=self._table[slots].tobytes())
            for index, slots in scored.items():
                if score := result.scores[index]:
                    result.scores[index] = replace(score, experts=self._table[slots].tobytes())
            return result

        return finish

    def _slots(self, rows: Ints, positions: Ints) -> Ints:
        return self._blocks[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
