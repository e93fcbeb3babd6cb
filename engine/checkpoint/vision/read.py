"""Gives a model its vision, or the reason why it takes no images."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.configs.vision import ImageOptions
from continuo.engine.checkpoint.vision.gemma3 import GEMMA3
from continuo.engine.checkpoint.vision.gemma4 import GEMMA4
from continuo.engine.checkpoint.vision.idefics3 import IDEFICS3
from continuo.engine.checkpoint.vision.pixtral import PIXTRAL
from continuo.engine.checkpoint.vision.processor import read_processor
from continuo.engine.checkpoint.vision.qwen import QWEN

VISION_FAMILIES = {  # by the whole model's model_type
    **dict.fromkeys(["idefics3", "smolvlm"], IDEFICS3),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], QWEN),
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "mistral3": PIXTRAL,
}


def with_vision(
    model_config: ModelConfig, folder: Path, config: Any, is_wanted: bool, options: ImageOptions | None
) -> ModelConfig:
    """Adds what the checkpoint has for images. A model whose tower cannot run still serves text."""
    if getattr(config, "vision_config", None) is None or model_config.pooling:
        return model_config
    if not is_wanted:
        return replace(model_config, why_no_images="it was started with --language-model-only, or a limit of 0 images")
    family = VISION_FAMILIES.get(config.model_type)
    if not family:
        return replace(model_config, why_no_images=f"the vision tower of {config.model_type} is not supported")
    if not model_config.family:
        return replace(model_config, why_no_images="it runs through transformers")
    overrides = msgspec.to_builtins(options) if options else {}
    try:
        return replace(model_config, vision=family.read(config, read_processor(folder, family, overrides)))
    except (ValueError, TypeError, ArithmeticError) as error:  # the files can hold any value under a key
        if overrides:
            raise BadInputError(f"--mm-processor-kwargs cannot be applied: {error}") from None
        return replace(model_config, why_no_images=str(error))
