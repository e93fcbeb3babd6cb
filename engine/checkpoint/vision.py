"""Reads an Idefics3 or SmolVLM checkpoint's vision tower, and how it prepares images."""

from pathlib import Path
from typing import Any

from continuo.configs.files import read_json
from continuo.configs.model import ModelShape, Vision
from continuo.engine.models.families import ALL_BIASES, activation

_LANCZOS, _HALVES = 1, (0.5, 0.5, 0.5)


def vision_of(folder: Path, config: Any) -> Vision:
    own, processor = config.vision_config, _image_processor(folder)
    if processor.get("max_image_size", {}).get("longest_edge") != own.image_size:
        raise ValueError(f"the image processor's max_image_size is not the vision tower's image_size, {own.image_size}")
    heads = own.num_attention_heads
    tower = ModelShape(
        vocab_size=0,
        hidden_size=own.hidden_size,
        intermediate_size=own.intermediate_size,
        num_layers=own.num_hidden_layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=own.hidden_size // heads,
        max_positions=(own.image_size // own.patch_size) ** 2,
        norm_eps=own.layer_norm_eps,
        activation=activation(own.hidden_act, is_gated=False),
        is_causal=False,
        **ALL_BIASES,  # type: ignore[arg-type]
    )
    normalizes = processor.get("do_normalize", True)
    return Vision(
        tower=tower,
        tile_size=own.image_size,
        patch_size=own.patch_size,
        merged=config.scale_factor,
        longest_edge=processor.get("size", {}).get("longest_edge", 4 * 364) * bool(processor.get("do_resize", True)),
        splits=bool(processor.get("do_image_splitting", True)),
        resample=processor.get("resample", _LANCZOS),
        mean=tuple(processor.get("image_mean", _HALVES)) if normalizes else (0.0,) * 3,
        deviation=tuple(processor.get("image_std", _HALVES)) if normalizes else (1.0,) * 3,
        token_id=config.image_token_id,
    )


def _image_processor(folder: Path) -> Any:
    newer = folder / "processor_config.json"
    return (newer.is_file() and read_json(newer).get("image_processor")) or read_json(
        folder / "preprocessor_config.json"
    )
