"""Loads a checkpoint into transformers' own class, for a model that is not on the fast path."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from continuo.configs.errors import BadInputError
from continuo.configs.model import ModelConfig
from continuo.engine.checkpoint.slower_path import empty_model
from continuo.engine.models.loader import Weights
from continuo.engine.models.transformers_backend.packing import READ_STORED
from continuo.engine.weights.published.schemes import spellings
from continuo.engine.weights.tensor_fates import check_unused
from continuo.kernels.quantize import as_floats


def load_transformers_model(model_config: ModelConfig, weights: Weights, folder: Path, dtype: torch.dtype) -> Any:
    """Returns transformers' model, with any updates applied. Only the config is read from `folder`.

    Its quantised linear layers have a `READ_STORED`, and their weights only stand in for the stored ones.
    """
    empty = empty_model(_plain_config(folder))  # to learn the class, and its part of the config
    quantized = _quantized_linears(empty, weights)
    stand_ins = {}
    for name, module in quantized.items():
        shape = empty.get_submodule(name).weight.shape
        weights.read_matrix(module, *shape)  # which checks it, and keeps it out of `stored_tensors`
        stand_ins[f"{module}.weight"] = torch.zeros((), dtype=dtype).expand(shape)
    tensors = weights.stored_tensors()
    model = _from_tensors(model_config, empty, None if tensors is None else tensors | stand_ins, folder, dtype)

    # transformers changes some matrices as it loads them, and so needs their values.
    changed = [name for name, module in quantized.items() if not _holds(model, name, stand_ins[f"{module}.weight"])]
    if changed and tensors is not None:
        for module in map(quantized.pop, changed):
            key = f"{module}.weight"
            stand_ins[key] = as_floats(weights.read_matrix(module, *stand_ins[key].shape)).to(dtype)
        del model
        model = _from_tensors(model_config, empty, tensors | stand_ins, folder, dtype)

    for name, module in quantized.items():
        linear = model.get_submodule(name)
        setattr(linear, READ_STORED, functools.partial(weights.read_matrix, module, *linear.weight.shape))
    _apply_updates(model, weights, skipped={f"{name}.weight" for name in quantized})
    return model


def _plain_config(folder: Path) -> Any:
    """Returns the config as if nothing were quantised, or transformers would put in layers of its own."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _quantized_linears(model: Any, weights: Weights) -> dict[str, str]:
    """Returns the checkpoint's name for each linear module that it stores quantised."""
    head = model.get_output_embeddings()  # which a tie or an adapter may need as floats
    names = (name for name, module in model.named_modules() if type(module) is nn.Linear and module is not head)
    found = {name: next(filter(weights.is_compressed, spellings(name)), None) for name in names}
    return {name: module for name, module in found.items() if module}


def _holds(model: Any, module: str, tensor: Tensor) -> bool:
    weight = model.get_submodule(module).weight
    return bool(weight.data_ptr() == tensor.data_ptr() and weight.shape == tensor.shape)


def _apply_updates(model: Any, weights: Weights, skipped: set[str]) -> None:
    first_names: dict[int, str] = {}  # by a tensor's identity, to find the tied ones
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_name = first_names.setdefault(id(tensor), name)
        if first_name != name:
            weights.tie(name, first_name, *tensor.shape)
    for name, tensor in model.state_dict().items():
        if name not in skipped:
            weights.overwrite(name, tensor)


def _from_tensors(
    model_config: ModelConfig, empty: Any, tensors: dict[str, Tensor] | None, folder: Path, dtype: torch.dtype
) -> Any:
    """Builds a model like `empty` from a checkpoint's tensors, or with random weights if there are none."""
    options = {"dtype": dtype, "attn_implementation": "eager"}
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
