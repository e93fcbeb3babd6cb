"""Loads a model of transformers or diffusers whole, into memory of its own."""

import itertools
from typing import Any

import torch
from safetensors import SafetensorError

from continuo.configs.errors import BadInputError

_MAX_NAMED_TENSORS = 3


def load_pretrained(model_class: Any, folder: str, device: torch.device, **options: Any) -> Any:
    """Loads a model onto `device`. It refuses missing tensors, which both libraries would fill with random numbers."""
    name = options.get("subfolder") or "the checkpoint"
    try:
        model, report = model_class.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    except (OSError, RuntimeError, ValueError, SafetensorError) as error:
        raise BadInputError(f"{name} cannot be loaded: {error}") from None
    if missing := sorted(report["missing_keys"]):
        names = ", ".join(missing[:_MAX_NAMED_TENSORS])
        raise BadInputError(f"{name} lacks {len(missing)} of its tensors, such as {names}")
    # The tensors are still mapped from the file, so saving over it would change answers.
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        tensor.data = tensor.data.to(device, copy=True)
    return model
