"""The vision of Gemma 3."""

import math
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.configs.fates import no_effect, refused
from continuo.configs.model import Vision
from continuo.configs.vision import Gemma3Design
from continuo.engine.checkpoint.vision.processor import (
    BILINEAR,
    HALVES,
    Processor,
    VisionFamily,
)
from continuo.engine.checkpoint.vision.towers import (
    siglip_config,
)
from continuo.engine.models.families.keys import honoured

_IMAGE_KEYS = {
    "do_pan_and_scan": refused(unless=(False,)),
    **dict.fromkeys(
        ["pan_and_scan_min_crop_size", "pan_and_scan_max_num_crops", "pan_and_scan_min_ratio_to_activate"],
        no_effect("only do_pan_and_scan reads it"),
    ),
}
_DEFAULTS = {"size": {"height": 224, "width": 224}, "resample": BILINEAR, **HALVES}


def _read(config: Any, processor: Processor) -> Vision:
    tower = config.vision_config
    num_tokens = config.mm_tokens_per_image
    merged = tower.image_size // tower.patch_size // math.isqrt(num_tokens)
    if merged**2 * num_tokens != (tower.image_size / tower.patch_size) ** 2:
        raise BadInputError("mm_tokens_per_image must be a square that divides the vision tower's patches")
    processor.require(size={"height": tower.image_size, "width": tower.image_size})
    if "image_seq_length" in processor.values:
        processor.require(image_seq_length=num_tokens)
    design = Gemma3Design(
        image_size=tower.image_size,
        max_tokens=num_tokens,
        start_token_id=config.boi_token_index,
        end_token_id=config.eoi_token_index,
    )
    return Vision(
        design=design,
        tower=siglip_config(tower),
        patch_size=tower.patch_size,
        merged=merged,
        token_id=config.image_token_index,
        **processor.pixel_fields(),
    )


GEMMA3 = VisionFamily(("Gemma3",), honoured("image_seq_length"), _IMAGE_KEYS, _DEFAULTS, _read)
