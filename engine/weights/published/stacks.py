"""Quantised experts that are stored as one tensor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.engine.weights.published.scales import ScaledLevels, Shape
from continuo.kernels.quantize import Stored


class LazyExperts(Sequence[Stored]):
    """Makes each expert when it is asked for, so that a caller who keeps only some rows never holds two copies."""

    def __init__(self, count: int, make: Callable[[int], Stored]) -> None:
        self._indices = range(count)
        self._make = make

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indices[index]
        return list(map(self._make, chosen)) if isinstance(chosen, range) else self._make(chosen)


@dataclass(frozen=True, slots=True)
class Stack:
    stored: ScaledLevels  # with a first axis for the experts
    is_transposed: bool  # the levels are [experts, inputs, outputs]

    @property
    def count(self) -> int:
        return len(self.stored.levels)

    @property
    def expert_shape(self) -> Shape:
        levels = self.stored.levels
        _, outputs, columns = (levels.mT if self.is_transposed else levels).shape
        return outputs, 2 * columns if levels.dtype == torch.uint8 else columns

    def expert(self, index: int) -> ScaledLevels:
        """Returns one expert's tensors, with a row for each output."""
        stored = self.stored
        levels = stored.levels[index]
        scales = self._share_of(stored.scale_name, stored.scales, index)
        if self.is_transposed:
            levels = levels.T
            is_by_channel = scales.shape == (len(levels), 1)  # which fbgemm_fp8 stores as for a plain matrix
            scales = scales.T if scales.ndim == 2 and not is_by_channel else scales
        global_scales = stored.global_scales
        if global_scales is not None:
            global_scales = self._share_of(f"the global scale of {stored.name}", global_scales, index)
        # In a transposed stack, the gate's outputs and the up's may be interleaved.
        parts = 2 if ".gate_up_proj" in stored.name and not self.is_transposed else 1
        return replace(stored, levels=levels, scales=scales, global_scales=global_scales, parts=parts)

    def _share_of(self, name: str, values: Tensor, index: int) -> Tensor:
        if values.numel() == 1:
            return values.squeeze()
        if len(values) != self.count:
            raise BadInputError(f"{name} has shape {list(values.shape)}, which does not fit {self.count} experts")
        return values[index]


def stack_of(stored: ScaledLevels, are_floats_transposed: bool | None) -> Stack:
    """`are_floats_transposed` tells how the model stores experts that are not quantised, if that is known."""
    if stored.levels.ndim != 3:
        raise BadInputError(f"the weight {stored.name} has shape {list(stored.levels.shape)}, which is no stack's")
    _, rows, columns = stored.levels.shape
    of_expert = stored.scales.shape[1:]
    if stored.levels.dtype == torch.uint8:  # tools differ, but FP4 has scales for each output
        return Stack(stored, of_expert[:1] != (rows,) and of_expert[1:] == (columns,))
    if are_floats_transposed is not None:
        return Stack(stored, are_floats_transposed)
    # Square blocks and a whole tensor's scale mean the same either way, so only scales by channel need this.
    if rows == columns:  # fbgemm_fp8 has this name for the scales of Llama 4's experts, which are transposed
        return Stack(stored, of_expert == (1, columns) or stored.scale_name.endswith("_proj_scale"))
    return Stack(stored, of_expert in ((columns,), (1, columns), (columns, 1)))
