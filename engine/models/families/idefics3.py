"""Idefics3 and SmolVLM, which put a SigLIP vision tower in front of another family's text model."""

from continuo.engine.models.families.base import Wrapper
from continuo.engine.models.families.keys import WRAPPER, honoured

_KEYS = WRAPPER | honoured("vision_config", "image_token_id", "scale_factor", "_pad_token_id")

FAMILIES = {"idefics3": Wrapper(_KEYS), "smolvlm": Wrapper(_KEYS)}
