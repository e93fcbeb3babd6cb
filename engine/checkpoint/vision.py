"""Reads an Idefics3 or SmolVLM checkpoint's vision tower, and how it prepares images."""

from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import HONOURED, check_keys, no_effect, refused
from continuo.configs.files import read_json
from continuo.configs.model import ModelConfig, Vision
from continuo.engine.checkpoint.config_check import HonouredKeys
from continuo.engine.checkpoint.listing import read_optional_json
from continuo.engine.models.families.base import ALL_BIASES, activation
from continuo.engine.models.families.idefics3 import TOWER_KEYS

_LANCZOS = 1  # as Pillow numbers its filters
_HALVES = (0.5, 0.5, 0.5)
_CLASSES = tuple(f"{model}ImageProcessor{kind}" for model in ("Idefics3", "SmolVLM") for kind in ("", "Fast", "Pil"))
_NAMES_A_CLASS = no_effect("it names a class, and the model_type chooses ours")
IMAGE_PROCESSOR = {
    **dict.fromkeys(["do_resize", "size", "resample", "do_image_splitting", "max_image_size"], HONOURED),
    **dict.fromkeys(["do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"], HONOURED),
    **dict.fromkeys(["processor_class", "_processor_class", "auto_map"], _NAMES_A_CLASS),
    **dict.fromkeys(["do_pad", "pad_size"], no_effect("every tile has the same size")),
    **dict.fromkeys(
        ["do_center_crop", "crop_size", "default_to_square", "image_seq_length"],
        no_effect("this model's image processor does not read it"),
    ),
    **dict.fromkeys(
        ["data_format", "input_data_format", "device", "return_tensors", "disable_grouping", "return_row_col_info"],
        no_effect("it chooses how transformers holds the same pixels"),
    ),
    "do_convert_rgb": no_effect("the tower takes only RGB"),
    "video_sampling": no_effect("videos are refused"),
    "image_processor_type": refused("it must be Idefics3's or SmolVLM's", unless=_CLASSES),
}
PROCESSOR = {
    **dict.fromkeys(["image_processor", "image_seq_len", "chat_template"], HONOURED),
    **dict.fromkeys(["processor_class", "auto_map"], _NAMES_A_CLASS),
    "video_processor": no_effect("videos are refused"),
}


def vision_of(folder: Path, config: Any) -> Vision:
    tower = HonouredKeys(config.vision_config, TOWER_KEYS)
    processor, images = _read_processor(folder)
    if images.get("max_image_size", {"longest_edge": 364}) != {"longest_edge": tower.image_size}:
        raise BadInputError(
            f"the image processor's max_image_size is not the vision tower's image_size, {tower.image_size}"
        )
    mean, deviation = _normalization(images)
    vision = Vision(
        tower=_tower_model_config(tower),
        tile_size=tower.image_size,
        patch_size=tower.patch_size,
        merged=config.scale_factor,
        longest_edge=_longest_edge(images),
        splits=bool(images.get("do_image_splitting", True)),
        resample=images.get("resample", _LANCZOS),
        mean=mean,
        deviation=deviation,
        token_id=config.image_token_id,
    )
    stated = processor.get("image_seq_len", vision.tokens_per_tile)
    if stated != vision.tokens_per_tile:
        raise BadInputError(
            f"the processor's image_seq_len is {stated}, but a tile makes {vision.tokens_per_tile} tokens"
        )
    return vision


def _tower_model_config(tower: Any) -> ModelConfig:
    heads = tower.num_attention_heads
    return ModelConfig(
        vocab_size=0,
        hidden_size=tower.hidden_size,
        intermediate_size=tower.intermediate_size,
        num_layers=tower.num_hidden_layers,
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=tower.hidden_size // heads,
        max_positions=(tower.image_size // tower.patch_size) ** 2,
        norm_eps=tower.layer_norm_eps,
        activation=activation(tower.hidden_act, is_gated=False),
        is_causal=False,
        **ALL_BIASES,
    )


def _read_processor(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Reads the processor's config, and its image processor's. In both, null asks for the default."""
    path = folder / "processor_config.json"
    processor = read_optional_json(path)
    check_keys(processor, PROCESSOR, path.name, unlisted=refused())
    images = processor.get("image_processor")
    if not images:
        path = folder / "preprocessor_config.json"
        images = read_json(path)
    check_keys(images, IMAGE_PROCESSOR, path.name, unlisted=refused())
    return _without_nulls(processor), _without_nulls(images)


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value is not None
    }


def _longest_edge(images: dict[str, Any]) -> int:
    if not images.get("do_resize", True):
        return 0
    size = images.get("size", {"longest_edge": 4 * 364})
    if not isinstance(size, dict) or not size.get("longest_edge"):
        raise BadInputError(f"the image processor's size must have a longest_edge, and it is {size}")
    return int(size["longest_edge"])


def _normalization(images: dict[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and the deviation, for pixels from 0 to 1. Any other rescaling is folded into them."""
    brightest = 255 * images.get("rescale_factor", 1 / 255) if images.get("do_rescale", True) else 255

    def channels(name: str, neutral: float) -> tuple[float, ...]:
        given = images.get(name, _HALVES) if images.get("do_normalize", True) else neutral
        values = given if isinstance(given, list | tuple) else [given] * 3
        if len(values) != 3:
            raise BadInputError(f"the image processor's {name} must have one value or three")
        return tuple(value / brightest for value in values)

    return channels("image_mean", 0.0), channels("image_std", 1.0)
