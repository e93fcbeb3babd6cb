"""Phi-3, which is Llama with fused matrices, and may rotate only a part of each head."""

from dataclasses import replace

from continuo.engine.models.families.base import Family
from continuo.engine.models.families.keys import LLAMA_LIKE, TRAINING_ONLY, honoured
from continuo.engine.models.families.llama import LLAMA_NAMES, llama_fields
from continuo.engine.models.families.names import MLPNames

_KEYS = LLAMA_LIKE | honoured("sliding_window") | dict.fromkeys(["resid_pdrop", "embd_pdrop"], TRAINING_ONLY)
_NAMES = replace(LLAMA_NAMES, qkv=("self_attn.qkv_proj",), mlp=MLPNames(("mlp.gate_up_proj",), "mlp.down_proj"))

FAMILIES = {"phi3": Family("Phi3", _KEYS, llama_fields, _NAMES, has_partial_rope=True)}
