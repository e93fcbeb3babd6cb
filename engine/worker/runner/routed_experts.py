"""Records each token's experts in a table laid out like the KV cache, so that a cache hit finds them too.

They are sent with the sampled tokens: the first carries its prompt's, and each later one those of the token before it.
So whatever drops or repeats a token, such as a stop string, a wrong draft or a restart, does the same to them.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.configs.model import ModelConfig
from continuo.engine.models.model import ModelState, SideOutput
from continuo.engine.worker.platforms.capacity import Capacity
from continuo.engine.worker.runner.host_device_copy import start_download
from continuo.managers.messages import NO_LOGPROBS
from continuo.managers.scheduler.step import Ints, Step, StepResult


def new_route_table(config: ModelConfig, num_blocks: int) -> NDArray[np.uint16]:
    """Returns a table of [KV slots, layers, experts chosen]."""
    return np.zeros((num_blocks * BLOCK_SIZE, *config.routes_shape), np.uint16)


class RoutedExpertsRecorder:
    def __init__(self, state: ModelState, capacity: Capacity, device: torch.device, table: NDArray[np.uint16]) -> None:
        _, num_layers, top_k = table.shape
        choices = torch.zeros(num_layers, capacity.max_tokens, 2 * top_k, device=device)  # (expert, weight) pairs
        token_indices = torch.arange(capacity.max_tokens, dtype=torch.int32, device=device)
        state.outputs["routed_experts"] = SideOutput(choices, token_indices)
        self._step_experts = choices[:, :, ::2].transpose(0, 1)
        self._table = table
        self._block_tables = np.zeros((capacity.num_rows, blocks_for(capacity.max_model_len)), np.int64)
        self._is_requested = np.zeros(capacity.num_rows, bool)
        self._prompt_ends = np.zeros(capacity.num_rows, np.int64)  # a row's prompt is sent once it is computed to here

    def load(self, step: Step) -> None:
        for admission in step.admissions:
            self._is_requested[admission.row] = admission.sampling.routed_experts is not None
            self._prompt_ends[admission.row] = admission.prompt_length
            if admission.sampling.max_tokens == 0:  # a last token is never computed
                self._prompt_ends[admission.row] -= 1
        _, rows, indices, blocks = step.new_blocks[step.new_blocks[:, 0] == 0].T  # the full group's
        self._block_tables[rows, indices] = blocks

    def start_reading(self, step: Step, wait_for_result: Callable[[], StepResult]) -> Callable[[], StepResult]:
        """Returns a wait that also stores the step's experts and adds them to its result. Wait in the steps' order."""
        written_slots = self._slots(step.rows.repeat(step.counts), step.positions())
        wait_for_experts = start_download(self._step_experts[: len(written_slots)].to(torch.int16))
        slots_by_token, slots_by_score = self._slots_to_send(step)

        def wait() -> StepResult:
            result = wait_for_result()
            self._table[written_slots] = wait_for_experts()
            for index, slots in slots_by_token.items():
                logprobs = result.logprobs.get(index, NO_LOGPROBS)
                result.logprobs[index] = replace(logprobs, experts=self._table[slots].tobytes())
            for index, slots in slots_by_score.items():
                if score := result.scores[index]:
                    result.scores[index] = replace(score, experts=self._table[slots].tobytes())
            return result

        return wait

    def _slots_to_send(self, step: Step) -> tuple[dict[int, Ints], dict[int, Ints]]:
        """Returns the table's slots that go with each of the step's sampled tokens, and with each of its scores."""
        slots_by_token = {}
        slots_by_score = {}
        ends = step.starts + step.counts
        tokens_so_far = step.samples.cumsum()
        ends_prompt = ends == self._prompt_ends[step.rows]
        for entry in np.flatnonzero(self._is_requested[step.rows] & (step.samples | ends_prompt)).tolist():
            first = 0 if ends_prompt[entry] else ends[entry] - 1
            slots = self._slots(step.rows[entry], np.arange(first, ends[entry]))
            if step.samples[entry]:
                slots_by_token[int(tokens_so_far[entry]) - 1] = slots
            elif step.scored is not None and step.scored[entry]:  # no token will come, so the last score carries them
                slots_by_score[int(step.scored[: entry + 1].sum()) - 1] = slots
        return slots_by_token, slots_by_score

    def _slots(self, rows: Ints, positions: Ints) -> Ints:
        return self._block_tables[rows, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
