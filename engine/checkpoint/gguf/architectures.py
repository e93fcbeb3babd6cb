"""The GGUF architectures that run, by llama.cpp's names for them."""

from collections.abc import Callable
from typing import NamedTuple

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf import configs
from continuo.engine.checkpoint.gguf.header import shown
from continuo.engine.checkpoint.gguf.metadata import GGUFModel, Json, Keys


class Architecture(NamedTuple):
    config: Callable[[GGUFModel], Json]
    interleaves_rope: bool = False  # the converter put each rotated pair of a query or a key side by side


ARCHITECTURES = {
    "llama": Architecture(configs.llama, interleaves_rope=True),
    "mistral3": Architecture(configs.mistral3, interleaves_rope=True),
    "smollm3": Architecture(configs.smollm3, interleaves_rope=True),
    "phi3": Architecture(configs.phi3),
    "qwen2": Architecture(configs.qwen2),
    **dict.fromkeys(["qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"], Architecture(configs.qwen3)),
    **dict.fromkeys(["qwen35", "qwen35moe", "qwen3next"], Architecture(configs.qwen35)),
    "gemma": Architecture(configs.gemma),
    "gemma2": Architecture(configs.gemma2),
    "gemma3": Architecture(configs.gemma3),
    "gemma4": Architecture(configs.gemma4),
    "gpt-oss": Architecture(configs.gpt_oss),
    **dict.fromkeys(["granite", "granitemoe", "granitehybrid"], Architecture(configs.granite, interleaves_rope=True)),
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], Architecture(configs.nemotron_h, interleaves_rope=True)),
    **dict.fromkeys(["lfm2", "lfm2moe"], Architecture(configs.lfm2)),
    "glm4moe": Architecture(configs.glm4moe),
    "minimax-m2": Architecture(configs.minimax_m2),
}

_NOT_MODELS = {
    "adapter": "it is an adapter. Name its base model, and give --lora-modules the adapter's PEFT folder",
    "imatrix": "it is an importance matrix, not a model",
    "mmproj": "it is a projector for images or audio. Name the language model's file",
}
# Outside these and the architecture's, the tokenizer's and the sampler's, llama.cpp reads no key for these models.
_REFUSED_PREFIXES = ("prism.", "adapter.")
_QUANTIZATION_VERSION = 2


def architecture_of(model: GGUFModel) -> Architecture:
    """Returns a model's architecture, and refuses a file that is not one of them."""
    general = Keys(model.all_values, "general.")
    kind = "mmproj" if model.architecture == "clip" else general.get("type", str, "model")
    if kind in _NOT_MODELS:
        raise BadInputError(_NOT_MODELS[kind])
    if model.architecture not in ARCHITECTURES:
        raise BadInputError(
            f"its architecture {shown(model.architecture)} is not supported in GGUF; these are: "
            f"{', '.join(sorted(ARCHITECTURES))}"
        )
    if any(tensor.block_size > 1 for tensor in model.tensors.values()):
        general.expect("quantization_version", _QUANTIZATION_VERSION)
    for prefix in _REFUSED_PREFIXES:
        Keys(model.all_values, prefix).check_all_read()
    return ARCHITECTURES[model.architecture]
