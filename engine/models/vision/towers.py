"""Chooses a model's vision tower."""

from collections.abc import Callable
from dataclasses import replace

from continuo.configs.model import ModelConfig, Vision
from continuo.configs.vision import Gemma3Design, Gemma4Design, Idefics3Design, PixtralDesign, QwenDesign
from continuo.engine.models.loader import LoadContext
from continuo.engine.models.parallel import NO_TP
from continuo.engine.models.vision.base import VisionTower
from continuo.engine.models.vision.gemma3 import Gemma3Tower
from continuo.engine.models.vision.gemma4 import Gemma4Tower
from continuo.engine.models.vision.idefics3 import Idefics3Tower
from continuo.engine.models.vision.pixtral import PixtralTower
from continuo.engine.models.vision.qwen import QwenTower

_TOWERS: dict[type, Callable[[LoadContext, Vision, ModelConfig], VisionTower]] = {
    Idefics3Design: Idefics3Tower,
    QwenDesign: QwenTower,
    Gemma3Design: Gemma3Tower,
    Gemma4Design: Gemma4Tower,
    PixtralDesign: PixtralTower,
}


def build_tower(context: LoadContext, model_config: ModelConfig) -> VisionTower:
    """Builds the vision tower. Every rank has the whole of it."""
    assert model_config.vision
    return _TOWERS[type(model_config.vision.design)](replace(context, tp=NO_TP), model_config.vision, model_config)
