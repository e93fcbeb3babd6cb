"""Finds all that the settings name: the model, and any draft model."""

import os
from pathlib import Path

import msgspec

from continuo.configs.model import ModelDescription, ModelFiles, ModelShape
from continuo.configs.settings import Settings
from continuo.engine.checkpoint.adapters import fetch_adapters
from continuo.engine.checkpoint.description import describe
from continuo.engine.checkpoint.locate import locate_description, locate_weights


def fetch(settings: Settings) -> tuple[ModelDescription, ModelFiles]:
    folder, model = _read_description(settings)
    _check_quantization(settings, model.shape)
    draft, adapters = _fetch_draft(settings, model.shape), fetch_adapters(settings)
    return model, ModelFiles(model.shape, _weights_folder(settings, folder), draft, adapters)


def _check_quantization(settings: Settings, shape: ModelShape) -> None:
    if settings.quantization not in (None, "int8", "int4") and not shape.stored_quantization:
        cause = (
            f"--quantization {settings.quantization} is for a checkpoint that was published so, and this one was not"
        )
        raise ValueError(f"{cause}. int8 or int4 rounds it as it loads")


def _fetch_draft(settings: Settings, main: ModelShape) -> ModelFiles | None:
    if not (config := settings.speculative_config) or not config.model or main.pooling:
        return None
    own = msgspec.structs.replace(settings, model=config.model, revision=config.revision, skip_tokenizer_init=True)
    own = msgspec.structs.replace(own, runner="generate", model_impl="auto")
    try:
        folder, model = _read_description(own)
        if (size := model.shape.vocab_size) != main.vocab_size:
            raise ValueError(f"its vocabulary has {size} tokens, and the main model's has {main.vocab_size}")
        return ModelFiles(msgspec.structs.replace(model.shape, vision=None), _weights_folder(own, folder))
    except ValueError as error:
        raise ValueError(f"the draft model cannot be used: {error}") from None


def _read_description(settings: Settings) -> tuple[Path, ModelDescription]:
    folder = locate_description(settings.model, settings.revision, settings.trust_remote_code)
    return folder, describe(folder, settings)


def _weights_folder(settings: Settings, described_in: Path) -> bytes:
    return os.fsencode(
        described_in if settings.load_format == "dummy" else locate_weights(settings.model, described_in)
    )
