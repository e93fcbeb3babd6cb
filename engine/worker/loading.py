"""Builds a model from its files."""

import contextlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from continuo.configs.model import AdapterFiles, ModelFiles
from continuo.configs.settings import Settings
from continuo.engine.models.adapters import Adapter
from continuo.engine.models.decoder import Decoder
from continuo.engine.models.encoder import Encoder
from continuo.engine.models.families import FAMILIES
from continuo.engine.models.loader import Loader, Source
from continuo.engine.models.model import Model
from continuo.engine.models.pooling import Pooler
from continuo.engine.models.vision import VisionTower
from continuo.engine.models.weights import Weights
from continuo.engine.worker.platforms import Platform, asked_dtype
from continuo.engine.worker.quantized_weights import QuantizedWeights
from continuo.engine.worker.weights import RandomWeights, SafetensorsWeights

logger = logging.getLogger(__name__)

_SPARE_WHEN_POOLING = ("pooler.", "bert.pooler.", "roberta.pooler.", "cls.", "lm_head.")


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    has_adapters: bool = False
    tower: VisionTower | None = None
    pooler: Pooler | None = None


def load_model(settings: Settings, files: ModelFiles, platform: Platform, bits: int | None) -> LoadedModel:
    shape, ops, folder = files.shape, platform.ops, Path(os.fsdecode(files.folder))
    adapters, opened = list(map(_read_adapter, files.adapters)), dict[str, Any]()
    is_random, stack = settings.load_format == "dummy", contextlib.ExitStack()
    if is_random:
        logger.warning("the weights are random (--load-format dummy), so the output means nothing")

    def weights_in(inner: str) -> Weights:
        dtype, stored = asked_dtype(settings), shape.stored_quantization
        if is_random:
            return RandomWeights(shape, dtype, ops.device)
        if inner not in opened:
            own = (
                QuantizedWeights(folder / inner, dtype, stored) if stored else SafetensorsWeights(folder / inner, dtype)
            )
            opened[inner] = stack.enter_context(own)
        return opened[inner]  # type: ignore[no-any-return]

    with stack:
        source = Source(ops, weights_in(""), bits, adapters)
        if shape.family:
            model: Model = (Encoder if shape.num_segments else Decoder)(
                Loader(source, shape, FAMILIES[shape.family].layout)
            )
        else:
            from continuo.engine.models.fallback import TransformersModel

            model = TransformersModel(shape, source, folder, platform.weight_dtype, is_random)
        tower = VisionTower(source, shape, platform.default_max_tokens) if shape.vision else None
        pooler = Pooler(shape, ops, weights_in) if shape.pooling else None
    for adapter in adapters:
        adapter.check_all_used()
    unread = opened[""].unread if opened and shape.family else ()
    if unread := [name for name in unread if not (pooler and name.startswith(_SPARE_WHEN_POOLING))]:
        logger.warning("the model has no use for %d stored tensors, such as %s", len(unread), min(unread))
    return LoadedModel(model, bool(adapters), tower, pooler)


def _read_adapter(files: AdapterFiles) -> Adapter:
    path = Path(os.fsdecode(files.folder), "adapter_model.safetensors")
    try:
        return Adapter(files, load_file(path))
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read the adapter {files.name!r} from {path}: {error}") from None
