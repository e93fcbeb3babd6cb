"""The sources of weights: a checkpoint's safetensors files, whole or sharded, or a random generator."""

import json
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from continuo.configs.model import ModelShape
from continuo.engine.models.weights import Weights

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids")  # that older versions saved


class SafetensorsWeights(Weights, ExitStack):
    """Use it in a `with` block: the files stay mapped until that ends."""

    def __init__(self, folder: Path, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._folder, self._dtype = folder, dtype
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file = self.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise ValueError(f"cannot read the weights in {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.unread = {name for name in self._files if not name.endswith(_BUFFERS)}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def raw(self, name: str) -> Tensor:
        if name not in self._files:
            raise ValueError(f"the weight {name} is missing from {self._folder}")
        self.unread.discard(name)
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self.raw(name)
        if tensor.shape != shape:
            raise ValueError(f"the weight {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}")
        if tensor.dtype not in _FLOATS:
            raise ValueError(f"the weight {name} is stored as {tensor.dtype}, which is not supported")
        return tensor.to(self._dtype or tensor.dtype)


def _weight_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    if (index := folder / "model.safetensors.index.json").is_file():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{index} is not a valid index of shards: {error!r}") from None
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise ValueError(f"{folder} has no .safetensors weights; pickled ones (.bin, .pt) are never loaded")


class RandomWeights(Weights):
    """The same weights on every start, so that a config alone can be benchmarked."""

    def __init__(self, shape: ModelShape, dtype: torch.dtype | None, device: torch.device) -> None:
        self._tied = shape.tied_embeddings
        self._dtype = dtype or getattr(torch, shape.stored_dtype)
        self._device = device

    def __contains__(self, name: str) -> bool:
        return not (self._tied and name.endswith("lm_head.weight"))

    def read(self, name: str, *shape: int) -> Tensor:
        weight = torch.empty(shape, dtype=self._dtype, device=self._device)
        if len(shape) == 1 and name.endswith(".weight"):  # a norm's
            return weight.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return weight.uniform_(-0.03, 0.03, generator=generator)
