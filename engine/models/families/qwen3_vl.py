"""Qwen3-VL, whose text model is Qwen3 with positions of three coordinates (M-RoPE)."""

from dataclasses import replace

from continuo.configs.fates import no_effect
from continuo.engine.models.families.base import Family, Wrapper
from continuo.engine.models.families.keys import LLAMA_LIKE, NO_VIDEO_OR_AUDIO, WRAPPER, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES
from continuo.engine.models.families.names import ExpertNames
from continuo.engine.models.families.qwen import QWEN_EXPERTS, SPARSE_LAYERS, qwen3_fields

MROPE_KEYS = honoured("mrope_section")
QWEN_VL_KEYS = {
    **WRAPPER,
    **honoured("vision_config", "image_token_id", "vision_start_token_id", "vision_end_token_id"),
    "video_token_id": NO_VIDEO_OR_AUDIO,
}
_TEXT_KEYS = LLAMA_LIKE | honoured("attention_bias") | {"layer_types": no_effect("transformers only notes it")}
_MOE_KEYS = _TEXT_KEYS | QWEN_EXPERTS | SPARSE_LAYERS
_MOE_NAMES = replace(LLAMA_NAMES, experts=ExpertNames(may_be_transposed=True))

FAMILIES = {
    "qwen3_vl_text": Family("Qwen3VL", _TEXT_KEYS, qwen3_fields, LLAMA_NAMES, rope_keys=MROPE_KEYS),
    "qwen3_vl_moe_text": Family("Qwen3VLMoe", _MOE_KEYS, qwen3_fields, _MOE_NAMES, rope_keys=MROPE_KEYS),
    "qwen3_vl": Wrapper(QWEN_VL_KEYS),
    "qwen3_vl_moe": Wrapper(QWEN_VL_KEYS),
}
