"""The vision of Gemma 4."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import no_effect
from continuo.configs.layers import Rope
from continuo.configs.model import ModelConfig, Vision
from continuo.configs.vision import Gemma4Design
from continuo.engine.checkpoint.config_check import HonouredKeys
from continuo.engine.checkpoint.vision.processor import BICUBIC, NOT_READ, Processor, VisionFamily
from continuo.engine.checkpoint.vision.towers import EVERY_TOWER, axial_frequencies, pairs_per_axis
from continuo.engine.models.families import specs
from continuo.engine.models.families.keys import NO_VIDEO_OR_AUDIO, honoured

TOWER_KEYS = {
    **EVERY_TOWER,
    **honoured("num_key_value_heads", "head_dim", "hidden_activation", "rms_norm_eps", "rope_parameters"),
    **honoured("pooling_kernel_size", "position_embedding_size", "use_clipped_linears", "standardize"),
    **dict.fromkeys(["max_position_embeddings", "attention_bias"], no_effect("transformers' tower does not read it")),
}
_KEYS = {
    "image_seq_length": no_effect("an image's size decides its tokens"),
    **dict.fromkeys(["feature_extractor", "audio_seq_length", "audio_ms_per_token"], NO_VIDEO_OR_AUDIO),
}
_IMAGE_KEYS = honoured("patch_size", "max_soft_tokens", "pooling_kernel_size") | {"size": NOT_READ}
_DEFAULTS = {
    "patch_size": 16,
    "max_soft_tokens": 280,
    "pooling_kernel_size": 3,
    "resample": BICUBIC,
    "do_normalize": False,
    "image_mean": 0.0,
    "image_std": 1.0,
}
_TRAINED_TOKENS = (70, 140, 280, 560, 1120)


def _read(config: Any, processor: Processor) -> Vision:
    tower = HonouredKeys(config.vision_config, TOWER_KEYS, is_causal=False)
    merged = tower.pooling_kernel_size
    processor.require(patch_size=tower.patch_size, pooling_kernel_size=merged)
    max_tokens = processor.images["max_soft_tokens"]
    if max_tokens not in _TRAINED_TOKENS or max_tokens * merged > tower.position_embedding_size:
        fitting = [count for count in _TRAINED_TOKENS if count * merged <= tower.position_embedding_size]
        raise BadInputError(f"max_soft_tokens must be one of {fitting}, not {max_tokens}")
    design = Gemma4Design(
        max_tokens=max_tokens,
        has_clamps=bool(tower.use_clipped_linears),
        is_standardized=bool(tower.standardize),
        start_token_id=config.boi_token_id,
        end_token_id=config.eoi_token_id,
        pad_token_id=config.text_config.pad_token_id or 0,
    )
    return Vision(
        design=design,
        tower=_tower_config(tower),
        patch_size=tower.patch_size,
        merged=merged,
        token_id=config.image_token_id,
        **processor.pixel_fields(),
    )


def _tower_config(tower: Any) -> ModelConfig:
    pairs = pairs_per_axis(tower.head_dim)
    axes = (1,) * pairs + (0,) * pairs  # the column comes first
    rope = Rope(2 * axial_frequencies(tower, 2 * pairs), tower.head_dim, layout="halves_by_axis", axes=axes)
    mixer = specs.attention(tower, 0, scale=1.0, rope=rope, qk_norm="head", value_norm=True)
    ffn = specs.mlp(tower, activation=tower.hidden_activation)
    return ModelConfig(
        vocab_size=0,
        hidden_size=tower.hidden_size,
        layers=specs.layers(tower, lambda _: mixer, lambda _: ffn),
        max_positions=tower.position_embedding_size,
        norm_eps=tower.rms_norm_eps,
        is_causal=False,
        other_parameters=2 * tower.position_embedding_size * tower.hidden_size,
    )


GEMMA4 = VisionFamily(("Gemma4",), _KEYS, _IMAGE_KEYS, _DEFAULTS, _read)
