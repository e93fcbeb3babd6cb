"""The registry of the model families on the fast path.

Each file named below has a dict `FAMILIES`, by model_type. A family holds its config keys, how it differs from Llama,
and its weight names. The front imports this package, so nothing in it may import torch or transformers.
"""

import importlib

from continuo.engine.models.families.base import Family, Wrapper

_FILES = (
    *("llama", "mistral", "smollm3", "phi3", "granite", "gpt2", "gpt_oss"),
    *("qwen", "qwen3_vl", "qwen3_5", "gemma", "gemma4", "muse"),
    *("deepseek", "glm", "minimax", "nemotron", "lfm2"),
    *("bert", "distilbert", "modernbert", "idefics3"),
)

_REGISTERED: dict[str, Family | Wrapper] = {
    model_type: entry
    for file in _FILES
    for model_type, entry in importlib.import_module(f"{__name__}.{file}").FAMILIES.items()
}
FAMILIES = {model_type: entry for model_type, entry in _REGISTERED.items() if isinstance(entry, Family)}
WRAPPERS = {model_type: entry for model_type, entry in _REGISTERED.items() if isinstance(entry, Wrapper)}
