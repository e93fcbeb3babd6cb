"""The vision of Idefics3 and SmolVLM."""

from typing import Any

from continuo.configs.fates import no_effect
from continuo.configs.model import Vision
from continuo.configs.vision import Idefics3Design
from continuo.engine.checkpoint.vision.processor import (
    HALVES,
    LANCZOS,
    Processor,
    VisionFamily,
)
from continuo.engine.checkpoint.vision.towers import siglip_config
from continuo.engine.models.families.keys import NO_VIDEO_OR_AUDIO, honoured

_IMAGE_KEYS = {
    **honoured("do_resize", "do_image_splitting", "max_image_size"),
    "return_row_col_info": no_effect("it chooses what else transformers returns"),
    "video_sampling": NO_VIDEO_OR_AUDIO,
}
_DEFAULTS = {"size": {"longest_edge": 4 * 364}, "max_image_size": {"longest_edge": 364}, "resample": LANCZOS, **HALVES}


def _read(config: Any, processor: Processor) -> Vision:
    tower = config.vision_config
    images = processor.images
    processor.require(max_image_size={"longest_edge": tower.image_size})
    if "image_seq_len" in processor.values:
        processor.require(image_seq_len=(tower.image_size // tower.patch_size // config.scale_factor) ** 2)
    design = Idefics3Design(
        tile_size=tower.image_size,
        longest_edge=processor.size("longest_edge") if images.get("do_resize", True) else 0,
        splits=bool(images.get("do_image_splitting", True)),
    )
    return Vision(
        design=design,
        tower=siglip_config(tower),
        patch_size=tower.patch_size,
        merged=config.scale_factor,
        token_id=config.image_token_id,
        **processor.pixel_fields(),
    )


IDEFICS3 = VisionFamily(("Idefics3", "SmolVLM"), honoured("image_seq_len"), _IMAGE_KEYS, _DEFAULTS, _read)
