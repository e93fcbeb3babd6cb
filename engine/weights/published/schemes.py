"""What a config alone says of how a module is stored, for estimates and random weights. A load goes by the tensors."""

import re

from continuo.configs.model import StoredQuantization, WeightScheme
from continuo.engine.weights.names import layer_of, plain_name

_EMBEDDING = re.compile(r"embed_tokens(_per_layer)?|wte|wpe|embeddings(\.\w+)?")
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.", "")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def is_table(module: str) -> bool:
    """Tells whether a module is an embedding or the head."""
    return class_of(module) == "Embedding" or plain_name(module) == "lm_head"


def class_of(module: str) -> str:
    return "Embedding" if _EMBEDDING.fullmatch(plain_name(module)) else "Linear"


def spellings(module: str) -> list[str]:
    """Returns a module's name, and then the others that a checkpoint or its config may have for it."""
    plain = plain_name(module)
    names = [plain]
    if ".mlp.experts." in plain:
        stem, _, leaf = plain.replace(".mlp.", ".block_sparse_moe.").rpartition(".")
        names.append(f"{stem}.{_MIXTRAL_NAMES.get(leaf, leaf)}")
    return list(dict.fromkeys([module, *(root + name for root in _ROOTS for name in names)]))


def configured_scheme(stored: StoredQuantization, module: str) -> WeightScheme | None:
    """Returns the scheme of a module or a stack of experts. Vision towers count as floats, which they usually are."""
    if not stored.bits or not (is_table(module) or layer_of(module) is not None):
        return None
    first_expert = re.sub(r"\.experts\.(gate_)?(?=up_proj|down_proj)", ".experts.0.", module)
    return stored.scheme_for(spellings(first_expert), class_of(module))


def layout_of(scheme: WeightScheme) -> str | None:
    """Returns the layout in which a scheme's matrices are held, or None for 16-bit floats."""
    group = scheme.block[1] if scheme.block else 0
    if scheme.is_float and scheme.bits == 4:
        return "nvfp4" if group == 16 else "mxfp4"
    if scheme.is_float:
        return None if group % 32 else "fp8_32" if group % 128 else "fp8"
    if group % 32 or scheme.is_reordered:
        return "int8"
    if scheme.is_symmetric:
        return f"q{scheme.bits}_0"
    return "q4_1" if scheme.bits == 4 else "int8"
