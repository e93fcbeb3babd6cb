"""The vision of Mistral 3, whose tower is Pixtral's."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import no_effect, refused
from continuo.configs.layers import Rope
from continuo.configs.model import ModelConfig, Vision
from continuo.configs.vision import PixtralDesign
from continuo.engine.checkpoint.config_check import HonouredKeys
from continuo.engine.checkpoint.vision.processor import BICUBIC, CLIP_COLOURS, Processor, VisionFamily
from continuo.engine.checkpoint.vision.towers import EVERY_TOWER, axial_frequencies, pairs_per_axis
from continuo.engine.models.families import specs
from continuo.engine.models.families.keys import honoured

TOWER_KEYS = {
    **EVERY_TOWER,
    **honoured("head_dim", "hidden_act", "rope_parameters", "rope_theta"),
    "image_size": no_effect("the processor sets an image's size"),
}
_KEYS = honoured("patch_size", "spatial_merge_size", "image_token", "image_break_token", "image_end_token")
_IMAGE_KEYS = {
    "patch_size": no_effect("the processor's own replaces it"),
    "do_center_crop": refused(unless=(False,)),
}
_DEFAULTS = {"size": {"longest_edge": 1024}, "resample": BICUBIC, **CLIP_COLOURS}
_NORM_EPS = 1e-5


def _read(config: Any, processor: Processor) -> Vision:
    if config.vision_config.model_type != "pixtral" or config.vision_feature_layer != -1:
        raise BadInputError("only the last layer of a Pixtral tower is supported (vision_feature_layer -1)")
    tower = HonouredKeys(config.vision_config, TOWER_KEYS, is_causal=False)
    processor = processor._replace(values={"patch_size": 16, "spatial_merge_size": 1} | processor.values)
    processor.require(patch_size=tower.patch_size, spatial_merge_size=config.spatial_merge_size)
    design = PixtralDesign(
        longest_edge=processor.size("longest_edge"),
        projector_function=specs.function(config.projector_hidden_act),
        has_projector_bias=bool(config.multimodal_projector_bias),
        row_end_token=processor.values.get("image_break_token", "[IMG_BREAK]"),
        end_token=processor.values.get("image_end_token", "[IMG_END]"),
    )
    return Vision(
        design=design,
        tower=_tower_config(tower, config.text_config.hidden_size),
        patch_size=tower.patch_size,
        merged=config.spatial_merge_size,
        token_id=config.image_token_index,
        **processor.pixel_fields(),
    )


def _tower_config(tower: Any, text_size: int) -> ModelConfig:
    pairs = pairs_per_axis(tower.head_dim)
    frequencies = axial_frequencies(tower, tower.head_dim)  # rows and columns take turns at them
    rope = Rope(frequencies[::2] + frequencies[1::2], tower.head_dim, axes=(0,) * pairs + (1,) * pairs)
    mixer = specs.attention(tower, 0, rope=rope)
    return ModelConfig(
        vocab_size=0,
        hidden_size=tower.hidden_size,
        layers=specs.layers(tower, lambda _: mixer, lambda _: specs.mlp(tower)),
        max_positions=0,
        norm_eps=_NORM_EPS,
        is_causal=False,
        other_parameters=(tower.hidden_size + text_size) * text_size,
    )


PIXTRAL = VisionFamily(("Pixtral",), _KEYS, _IMAGE_KEYS, _DEFAULTS, _read)
