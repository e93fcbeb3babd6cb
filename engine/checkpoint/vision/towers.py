"""What the configs of several families' vision towers share."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import no_effect, refused
from continuo.configs.model import ModelConfig
from continuo.engine.checkpoint.config_check import HonouredKeys
from continuo.engine.checkpoint.rope import default_frequencies
from continuo.engine.models.families.keys import EVERY_MODEL, TRAINING_ONLY, honoured
from continuo.engine.models.families.specs import biased_layers

THREE_CHANNELS = refused("images must have three", unless=(3,))
EVERY_TOWER = {
    **EVERY_MODEL,
    **honoured("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size"),
    "attention_dropout": TRAINING_ONLY,
    "num_channels": THREE_CHANNELS,
}
SIGLIP_KEYS = {
    **EVERY_TOWER,
    **honoured("image_size", "hidden_act", "layer_norm_eps"),
    "vision_use_head": no_effect("the model does not use that head's output"),
}
_USUAL_THETA = 10_000.0


def siglip_config(config: Any) -> ModelConfig:
    tower = HonouredKeys(config, SIGLIP_KEYS, is_causal=False)
    return ModelConfig(
        vocab_size=0,
        hidden_size=tower.hidden_size,
        layers=biased_layers(tower, tower.intermediate_size, tower.hidden_act),
        max_positions=(tower.image_size // tower.patch_size) ** 2,
        norm_eps=tower.layer_norm_eps,
        is_causal=False,
    )


def axial_frequencies(tower: Any, rotary_dim: int) -> tuple[float, ...]:
    """Returns the frequencies of a tower's RoPE. Older versions of transformers have no key for them, or no type."""
    parameters = getattr(tower, "rope_parameters", None) or {}
    if parameters.get("rope_type", "axial") not in ("axial", "default"):
        raise BadInputError(f"a vision tower's RoPE of type {parameters['rope_type']!r} is not supported")
    return default_frequencies(parameters.get("rope_theta", _USUAL_THETA), rotary_dim)


def pairs_per_axis(head_dim: int) -> int:
    """Returns how many of a head's pairs turn with a patch's row. As many turn with its column."""
    if head_dim % 4:
        raise BadInputError(f"a vision tower's head size must be a multiple of 4, not {head_dim}")
    return head_dim // 4
