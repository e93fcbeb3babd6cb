"""A checkpoint's weights, with those that updates have replaced."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from continuo.configs.errors import unknown_name
from continuo.engine.models.weights import Weights, select_rows
from continuo.engine.weights.names import BUFFERS, pieces, plain_name
from continuo.engine.weights.source import FLOATS, open_weights
from continuo.kernels.quantize import Weight


class _Piece(NamedTuple):
    file: int  # a later one is newer
    name: str  # as the update has it
    values: Tensor
    whole_shape: torch.Size  # of the tensor that it is a view of


class UpdatedWeights(Weights, ExitStack):
    """Use it in a `with` block. The files from `first_new` on are one update, which must not contradict itself."""

    def __init__(
        self, base: Weights, files: Sequence[bytes], first_new: int, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        super().__init__()
        self._base, self._first_new, self._dtype, self._device = base, first_new, dtype, device
        self._pieces: dict[str, _Piece] = {}
        self._asked: dict[str, None] = {}  # every name that the model has read
        self._used: set[str] = set()
        for index, path in enumerate(files):
            file = open_weights(Path(os.fsdecode(path)), self)
            for name in file.keys():  # noqa: SIM118 - it is no dict
                tensor = file.get_tensor(name)
                for key, values in pieces(name, tensor).items():
                    self._pieces[key] = self._newer(self._pieces.get(key), _Piece(index, name, values, tensor.shape))

    @property
    def needed_files(self) -> list[int]:
        return sorted({piece.file for key, piece in self._pieces.items() if key in self._used})

    def check_all_used(self, unread: set[str]) -> bool:
        """`unread` has the checkpoint's own tensors that were not read. Returns whether some are of no use."""
        spare = {key for name in unread if name not in self._asked and (key := plain_name(name)) not in self._used}
        new = {key: piece for key, piece in self._pieces.items() if piece.file >= self._first_new}
        changes_nothing = self._used.isdisjoint(new)
        for key, piece in new.items():
            if key not in self._used and key not in spare and (changes_nothing or not key.endswith(BUFFERS)):
                raise ValueError(unknown_name("weight", piece.name, self._asked))
        return bool(spare)

    def __contains__(self, name: str) -> bool:
        return name in self._base

    def has_matrix(self, module: str) -> bool:
        return self._base.has_matrix(module)

    def is_compressed(self, module: str) -> bool:
        return self._base.is_compressed(module)

    def stored_tensors(self) -> dict[str, Tensor] | None:
        return self._base.stored_tensors()

    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        wanted = pieces(name, torch.empty(shape, device="meta"))
        if not (found := self._find(name, wanted, shape)):
            return self._base.read(name, *shape, rows=rows)
        if len(shape) != 3 or plain_name(name) in found:
            (whole,) = found.values()
        else:  # a stack of experts, perhaps only some of them new
            parts = found if len(found) == len(wanted) else pieces(name, self._base.read(name, *shape)) | found
            whole = torch.cat([parts[key].to(self._device) for key in wanted]).view(shape)
        return select_rows(whole, rows).to(self._device, self._dtype or whole.dtype)

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Weight:
        self._asked[f"{module}.weight"] = None
        if plain_name(f"{module}.weight") in self._pieces:
            return self.read(f"{module}.weight", outputs, inputs, rows=rows)
        return self._base.read_matrix(module, outputs, inputs, rows)

    def tie(self, first: str, second: str, *shape: int) -> None:
        keys, base = [plain_name(first), plain_name(second)], self._base
        if not (given := [self._pieces[key] for key in keys if key in self._pieces]):
            return
        if first in base and second in base and not torch.equal(base.read(first, *shape), base.read(second, *shape)):
            return  # the checkpoint has them apart, whatever its config says
        self._pieces |= dict.fromkeys(keys, self._newer(given[0], given[-1]))
        self._used.update(keys)

    def overwrite(self, name: str, tensor: Tensor) -> None:
        targets = pieces(name, tensor)
        for key, values in self._find(name, targets, tuple(tensor.shape)).items():
            targets[key].copy_(values)

    def _find(self, name: str, wanted: dict[str, Tensor], shape: tuple[int, ...]) -> dict[str, Tensor]:
        self._asked[name] = None
        found = {key: self._pieces[key] for key in (*wanted, plain_name(name)) if key in self._pieces}
        for key, piece in found.items():
            is_other_stack = len(piece.whole_shape) == len(shape) and piece.whole_shape != shape
            if is_other_stack or key not in wanted or piece.values.shape != wanted[key].shape:
                raise ValueError(
                    f"the weight {piece.name} has shape {list(piece.whole_shape)}, but {name} has {list(shape)}"
                )
            if piece.values.dtype not in FLOATS and piece.values.dtype != wanted[key].dtype:
                raise ValueError(f"the weight {piece.name} is {piece.values.dtype}, not float32, float16 or bfloat16")
        self._used.update(found)
        return {key: piece.values for key, piece in found.items()}

    def _newer(self, first: _Piece | None, second: _Piece) -> _Piece:
        if first is None or first is second:
            return second
        if min(first.file, second.file) >= self._first_new and not torch.equal(
            first.values.float(), second.values.float()
        ):
            names = first.name if first.name == second.name else f"{first.name}, which is also {second.name},"
            raise ValueError(f"the update has two different values for the weight {names}".removesuffix(","))
        return max(first, second, key=lambda piece: piece.file)
