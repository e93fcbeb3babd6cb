"""Loads a checkpoint into transformers' own class, for a model that is not on the fast path."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.engine.checkpoint.slower_path import empty_model
from continuo.engine.models.loader import Weights
from continuo.engine.weights.tensor_fates import check_unused


def load_transformers_model(model_config: ModelConfig, weights: Weights, folder: Path, dtype: torch.dtype) -> Any:
    """Returns transformers' model, with any updates applied. Only the config is read from `folder`."""
    model = _from_tensors(model_config, weights.stored_tensors(), folder, dtype)
    first_names: dict[int, str] = {}  # by a tensor's identity, to find the tied ones
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            weights.tie(name, first_name, *tensor.shape)
    for name, tensor in model.state_dict().items():
        weights.overwrite(name, tensor)
    return model


def _from_tensors(
    model_config: ModelConfig, tensors: dict[str, Tensor] | None, folder: Path, dtype: torch.dtype
) -> Any:
    """Builds the model from a checkpoint's tensors, or with random weights if there are none."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    options = {"dtype": dtype, "attn_implementation": "eager"}
    empty = empty_model(config)  # to learn the class, and its part of the config
    if tensors is None:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return type(empty)._from_config(empty.config, **options).eval()
    try:
        # Given the folder, transformers would ignore the index, and apply any adapter there to every request.
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=tensors, output_loading_info=True, **options
        )
    except Exception as error:  # it raises many types
        raise BadInputError(f"transformers cannot load the weights in {folder}: {error}") from error
    if missing := report["missing_keys"]:
        raise BadInputError(f"the weight {min(missing)} is missing from {folder}")
    check_unused(report["unexpected_keys"], model_config)
    return model.eval()
