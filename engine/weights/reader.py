"""Opens the files that hold a model's tensors."""

import contextlib
import os
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from continuo.configs.adapters import AdapterFiles
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.models.layers.lora import LoRAAdapter
from continuo.engine.models.weights import Weights
from continuo.engine.weights.quantized import QuantizedWeights
from continuo.engine.weights.source import RandomWeights, SafetensorsWeights
from continuo.engine.weights.updated import UpdatedWeights


def asked_dtype(settings: EngineSettings) -> torch.dtype | None:
    """Returns the type that --dtype asks for, or None to keep each tensor's stored type."""
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)


class CheckpointReader(contextlib.ExitStack):
    """A model's weights, from its folder and those inside it. They stay mapped until the `with` block ends."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype | None, device: torch.device) -> None:
        super().__init__()
        self.folder = Path(os.fsdecode(files.folder))
        self._files, self._dtype = files, dtype
        self._device = device if files.is_random else torch.device("cpu")
        self._opened: dict[str, SafetensorsWeights] = {}

    @property
    def unread(self) -> set[str]:
        return self._opened[""].unread if self._opened else set()

    @property
    def is_needed(self) -> bool:
        """After a load: whether the updates leave any of the folder's tensors to be read."""
        return not self._files.shape.family or any(own.was_read for own in self._opened.values())

    @property
    def refusal(self) -> str | None:
        return self._files.refusal

    def stored(self, inner: str = "") -> Weights:
        shape, folder = self._files.shape, self.folder / inner
        if self._files.is_random:
            return RandomWeights(shape, self._dtype, self._device)
        if inner not in self._opened:
            stored = shape.stored_quantization
            own = QuantizedWeights(folder, self._dtype, stored) if stored else SafetensorsWeights(folder, self._dtype)
            self._opened[inner] = self.enter_context(own)
            own.refusal = self.refusal
        return self._opened[inner]

    def updated(self, num_new: int = 0) -> UpdatedWeights:
        updates = self._files.updates
        return self.enter_context(
            UpdatedWeights(self.stored(), updates, len(updates) - num_new, self._dtype, self._device)
        )


def read_adapter(files: AdapterFiles) -> LoRAAdapter:
    path = Path(os.fsdecode(files.folder), "adapter_model.safetensors")
    try:
        return LoRAAdapter(files, load_file(path))
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read the adapter {files.name!r} from {path}: {error}") from None
