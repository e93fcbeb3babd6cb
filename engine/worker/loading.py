"""Builds a model from its files."""

import contextlib
import functools
import logging
from dataclasses import dataclass, replace

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from continuo.configs.model import AdapterFiles, ModelFiles, ModelShape
from continuo.configs.settings import Settings
from continuo.engine.checkpoint.locate import local_folder, stamp_of
from continuo.engine.models.adapters import Adapter
from continuo.engine.models.decoder import Decoder
from continuo.engine.models.encoder import Encoder
from continuo.engine.models.families import FAMILIES
from continuo.engine.models.loader import Loader, Source
from continuo.engine.models.model import Model
from continuo.engine.models.pooling import Pooler
from continuo.engine.models.sharding import WHOLE, Shards
from continuo.engine.models.vision import VisionTower
from continuo.engine.models.weights import Weights
from continuo.engine.worker.platforms import Platform, asked_dtype
from continuo.engine.worker.quantized_weights import QuantizedWeights
from continuo.engine.worker.updated_weights import UpdatedWeights
from continuo.engine.worker.weights import RandomWeights, SafetensorsWeights

logger = logging.getLogger(__name__)

_SPARE_WHEN_POOLING = ("pooler.", "bert.pooler.", "roberta.pooler.", "cls.", "lm_head.")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    has_adapters: bool = False
    tower: VisionTower | None = None
    pooler: Pooler | None = None


class Shelf(contextlib.ExitStack):
    """A model's weights, from its folder and those inside it. They stay mapped until the `with` block ends."""

    def __init__(self, files: ModelFiles, dtype: torch.dtype | None, device: torch.device) -> None:
        super().__init__()
        self.folder = local_folder(files.folder)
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

    @functools.cached_property
    def refusal(self) -> str | None:
        if self._files.stamp and self._files.stamp != stamp_of(self.folder):
            return (
                f"the weights in {self.folder} have changed since they were loaded; update_weights_from_disk takes them"
            )
        return None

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


def load_model(
    settings: Settings, files: ModelFiles, platform: Platform, bits: int | None, shards: Shards = WHOLE
) -> LoadedModel:
    shape, adapters = files.shape, list(map(_read_adapter, files.adapters))
    if files.is_random and not files.updates:
        logger.warning("the weights are random (--load-format dummy), so the output means nothing")
    with Shelf(files, asked_dtype(settings), platform.ops.device) as shelf:
        source = Source(platform.ops, shelf.updated() if files.updates else shelf.stored(), bits, adapters, shards)
        if shape.family:
            model = build_family(source, shape)
        else:
            from continuo.engine.models.fallback import TransformersModel

            if shelf.refusal:
                raise ValueError(shelf.refusal)
            model = TransformersModel(shape, source, shelf.folder, platform.weight_dtype, files.is_random)
        loaded = LoadedModel(model, bool(adapters), *build_ends(source, shape, shelf, platform.default_max_tokens))
    for adapter in adapters:
        adapter.check_all_used()
    spare = shelf.unread if shape.family and not files.updates else ()
    if unread := [name for name in spare if not (shape.pooling and name.startswith(_SPARE_WHEN_POOLING))]:
        logger.warning("the model has no use for %d stored tensors, such as %s", len(unread), min(unread))
    return loaded


def load_tower(settings: Settings, files: ModelFiles, platform: Platform, bits: int | None) -> VisionTower:
    with Shelf(files, asked_dtype(settings), platform.ops.device) as shelf:
        source = Source(platform.ops, shelf.updated(), bits, list(map(_read_adapter, files.adapters)))
        return VisionTower(source, files.shape, platform.default_max_tokens)


def build_family(source: Source, shape: ModelShape) -> Model:
    assert shape.family
    return (Encoder if shape.num_segments else Decoder)(Loader(source, shape, FAMILIES[shape.family].layout))


def build_ends(
    source: Source, shape: ModelShape, shelf: Shelf, step_tokens: int
) -> tuple[VisionTower | None, Pooler | None]:
    """What comes before and after the model proper. Every rank has the whole of both."""
    tower = VisionTower(replace(source, shards=WHOLE), shape, step_tokens) if shape.vision else None
    if not shape.pooling:
        return tower, None
    return tower, Pooler(shape, source.ops, lambda inner: shelf.stored(inner) if inner else source.weights)


def _read_adapter(files: AdapterFiles) -> Adapter:
    path = local_folder(files.folder) / "adapter_model.safetensors"
    try:
        return Adapter(files, load_file(path))
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read the adapter {files.name!r} from {path}: {error}") from None
