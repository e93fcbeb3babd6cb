"""The vision of Qwen3-VL, and of Qwen3.5 and later."""

from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.layers import Activation, Attention, AttentionSpec, LayerSpec, MLPSpec, Rope
from continuo.configs.model import ModelConfig, Vision
from continuo.configs.vision import QwenDesign
from continuo.engine.checkpoint.config_check import HonouredKeys
from continuo.engine.checkpoint.vision.processor import BICUBIC, CLIP_COLOURS, Processor, VisionFamily
from continuo.engine.checkpoint.vision.towers import EVERY_TOWER, THREE_CHANNELS, axial_frequencies, pairs_per_axis
from continuo.engine.models.families import specs
from continuo.engine.models.families.keys import honoured

TOWER_KEYS = {
    **EVERY_TOWER,
    **honoured("depth", "num_heads", "hidden_act", "spatial_merge_size", "temporal_patch_size", "out_hidden_size"),
    **honoured("num_position_embeddings", "deepstack_visual_indexes", "rope_parameters"),
    "in_channels": THREE_CHANNELS,
}
_IMAGE_KEYS = honoured("min_pixels", "max_pixels", "patch_size", "temporal_patch_size", "merge_size")
_DEFAULTS = {
    "size": {"shortest_edge": 56**2, "longest_edge": 1280 * 28**2},  # despite their names, these are areas
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "resample": BICUBIC,
    **CLIP_COLOURS,
}
_NORM_EPS = 1e-6


def _read(config: Any, processor: Processor) -> Vision:
    tower = HonouredKeys(config.vision_config, TOWER_KEYS, is_causal=False)
    merged = tower.spatial_merge_size
    processor.require(patch_size=tower.patch_size, temporal_patch_size=tower.temporal_patch_size, merge_size=merged)
    if tower.out_hidden_size != config.text_config.hidden_size:
        raise BadInputError("the vision tower's out_hidden_size is not the text model's hidden_size")
    deep_layers = tuple(tower.deepstack_visual_indexes) if config.model_type.startswith("qwen3_vl") else ()
    if deep_layers != tuple(index for index in range(tower.depth) if index in deep_layers):
        raise BadInputError("deepstack_visual_indexes must be layers of the vision tower, in order")
    design = QwenDesign(
        min_pixels=processor.images.get("min_pixels") or processor.size("shortest_edge"),
        max_pixels=processor.images.get("max_pixels") or processor.size("longest_edge"),
        frames_per_patch=tower.temporal_patch_size,
        deep_layers=deep_layers,
        start_token_id=config.vision_start_token_id,
        end_token_id=config.vision_end_token_id,
    )
    return Vision(
        design=design,
        tower=_tower_config(tower, num_mergers=1 + len(deep_layers)),
        patch_size=tower.patch_size,
        merged=merged,
        token_id=config.image_token_id,
        **processor.pixel_fields(),
    )


def _tower_config(tower: Any, num_mergers: int) -> ModelConfig:
    head_dim = tower.hidden_size // tower.num_heads
    pairs = pairs_per_axis(head_dim)
    rope = Rope(2 * axial_frequencies(tower, 2 * pairs), head_dim, axes=(0,) * pairs + (1,) * pairs)
    mixer = AttentionSpec(
        num_heads=tower.num_heads,
        num_kv_heads=tower.num_heads,
        head_dim=head_dim,
        kind=Attention(head_dim**-0.5, is_causal=False),
        rope=rope,
        qkv_bias=True,
        out_bias=True,
    )
    ffn = MLPSpec(tower.intermediate_size, Activation(specs.function(tower.hidden_act), is_gated=False), has_bias=True)
    merged_width = tower.hidden_size * tower.spatial_merge_size**2
    return ModelConfig(
        vocab_size=0,
        hidden_size=tower.hidden_size,
        layers=(LayerSpec(mixer, ffn),) * tower.depth,
        max_positions=tower.num_position_embeddings,
        norm_eps=_NORM_EPS,
        is_causal=False,
        other_parameters=num_mergers * merged_width * (merged_width + tower.out_hidden_size),
    )


QWEN = VisionFamily(("Qwen2VL",), {}, _IMAGE_KEYS, _DEFAULTS, _read)
