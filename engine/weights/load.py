"""Builds a model from its files."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from continuo.configs.model import ModelConfig
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.engine.models.decoder import Decoder
from continuo.engine.models.encoder import Encoder
from continuo.engine.models.families import FAMILIES
from continuo.engine.models.layers.pooling import Pooler
from continuo.engine.models.loader import LoadContext, Loader, weight_bytes
from continuo.engine.models.model import Model
from continuo.engine.models.parallel import NO_TP, TensorParallel
from continuo.engine.models.tensor_fates import check_unused
from continuo.engine.models.vision.idefics3 import VisionTower
from continuo.engine.weights.reader import CheckpointReader, read_adapter
from continuo.engine.weights.source import SafetensorsWeights
from continuo.engine.worker.platforms.base import Platform, asked_dtype

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    has_adapters: bool = False
    tower: VisionTower | None = None
    pooler: Pooler | None = None
    default_adapter: int = 0  # the number of the one for requests that name none; 0 is no adapter


def expected_bytes(files: ModelFiles, dtype: torch.dtype, bits: int | None) -> int:
    """Estimates the memory of the loaded weights. Only a quantised checkpoint's tensors tell which stay floats."""
    if files.is_random or not files.shape.stored_quantization:
        return weight_bytes(files.shape, dtype, bits)
    with SafetensorsWeights(Path(os.fsdecode(files.folder)), None) as stored:
        return weight_bytes(files.shape, dtype, bits, stored.count_layer_floats())


def load_model(
    settings: EngineSettings, files: ModelFiles, platform: Platform, bits: int | None, shards: TensorParallel = NO_TP
) -> LoadedModel:
    shape, adapters = files.shape, list(map(read_adapter, files.adapters))
    if files.is_random and not files.updates:
        logger.warning("the weights are random (--load-format dummy), so the output means nothing")
    with CheckpointReader(files, asked_dtype(settings), platform.ops.device) as shelf:
        source = LoadContext(platform.ops, shelf.updated() if files.updates else shelf.stored(), bits, adapters, shards)
        if shape.family:
            model = build_family(source, shape)
        else:
            from continuo.engine.models.transformers_backend import TransformersModel

            model = TransformersModel(shape, source, shelf.folder, platform.weight_dtype)
        tower, pooler = build_ends(source, shape, shelf, platform.default_max_tokens)
    for adapter in adapters:
        adapter.check_all_used(shape)
    if shape.family and not files.updates:  # or else the folder was checked before them
        check_unused(shelf.unread, shape)
    default = next((number for number, adapter in enumerate(files.adapters, 1) if adapter.is_default), 0)
    return LoadedModel(model, bool(adapters), tower, pooler, default)


def load_tower(settings: EngineSettings, files: ModelFiles, platform: Platform, bits: int | None) -> VisionTower:
    with CheckpointReader(files, asked_dtype(settings), platform.ops.device) as shelf:
        source = LoadContext(platform.ops, shelf.updated(), bits, list(map(read_adapter, files.adapters)))
        return VisionTower(source, files.shape, platform.default_max_tokens)


def build_family(source: LoadContext, shape: ModelConfig) -> Model:
    assert shape.family
    return (Encoder if shape.num_segments else Decoder)(Loader(source, shape, FAMILIES[shape.family].layout))


def build_ends(
    source: LoadContext, shape: ModelConfig, shelf: CheckpointReader, step_tokens: int
) -> tuple[VisionTower | None, Pooler | None]:
    """What comes before and after the model proper. Every rank has the whole of both."""
    tower = VisionTower(replace(source, shards=NO_TP), shape, step_tokens) if shape.vision else None
    if not shape.pooling:
        return tower, None
    return tower, Pooler(shape, source.ops, lambda inner: shelf.stored(inner) if inner else source.weights)
