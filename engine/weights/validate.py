"""Checks new weights while the old ones still serve: it builds the model from them, and packs nothing."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from continuo.configs.model_files import ModelFiles
from continuo.engine.checkpoint.locate import weight_files
from continuo.engine.models.loader import LoadContext
from continuo.engine.models.tensor_fates import check_unused
from continuo.engine.weights.load import build_ends, build_family
from continuo.engine.weights.names import BUFFERS
from continuo.engine.weights.reader import CheckpointReader
from continuo.engine.weights.source import FLOATS, open_weights
from continuo.kernels.quantize import Weight
from continuo.kernels.reference import ReferenceOps
from continuo.managers.control_messages import CommandResult


class _DryOps(ReferenceOps):
    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, bits: int | None = None) -> Any:
        return None


def check_update(files: ModelFiles, num_new: int, dtype: torch.dtype | None) -> CommandResult:
    """The last `num_new` updates are new, or with none the folder is."""
    ops, shape = _DryOps(torch.float32), files.shape
    with CheckpointReader(files, None, ops.device) as shelf:
        new = [Path(os.fsdecode(own)) for own in files.updates[-num_new:]] if num_new else weight_files(shelf.folder)
        for path in new:
            _check_values(path, dtype)
        weights = shelf.updated(num_new)
        if shape.family:
            build_family(LoadContext(ops, weights), shape)
        else:
            from continuo.engine.models.transformers_backend import load_plain

            load_plain(shape, weights, shelf.folder, dtype or getattr(torch, shape.stored_dtype))
        build_ends(LoadContext(ops, weights), shape, shelf, step_tokens=1)
        if shape.family and not files.updates:
            check_unused(shelf.unread, shape)
        has_spare = weights.check_all_used(shelf.unread)
    return CommandResult(needed=tuple(weights.needed_files), needs_folder=shelf.is_needed or has_spare)


def _check_values(path: Path, dtype: torch.dtype | None) -> None:
    with contextlib.ExitStack() as stack:
        file = open_weights(path, stack)
        for name in file.keys():  # noqa: SIM118 - it is no dict
            tensor = file.get_tensor(name)
            if tensor.dtype in FLOATS and tensor.numel() and not name.endswith(BUFFERS):
                ends = torch.stack(tensor.aminmax())
                if not ends.isfinite().all():
                    raise ValueError(f"the weight {name} holds NaN or infinity")
                if not ends.to(dtype or ends.dtype).isfinite().all():
                    raise ValueError(f"the weight {name} holds values too large for {dtype}")
