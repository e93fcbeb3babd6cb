"""Takes the last hidden states from one of transformers' models as it runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from continuo.engine.models.model import ModelState


@contextlib.contextmanager
def keeping_hidden_states(model: Any, state: ModelState, indices: Tensor | list[int]) -> Iterator[None]:
    """Adds these tokens' hidden states to `state`, if it wants them. The block must call the model once.

    `output_hidden_states` would hold every layer's. And not every head calls its `base_model`, so all the models inside
    are watched: the last to return is the one that the head reads.
    """
    if state.hidden_states is None:
        yield
        return
    outputs: list[Tensor] = []
    inner = [module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model]
    hooks = [module.register_forward_hook(lambda _module, _inputs, out: outputs.append(out[0])) for module in inner]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
    state.hidden_states.append(outputs[-1][0, indices].flatten(1))
