"""The names that each tool gives to a matrix's levels and scales.

A `name` is that of the tensor of floats that they stand for: a module's weight, or a stack of experts.
"""

import re
from collections.abc import Iterable

from continuo.engine.weights.source import SafetensorsWeights

# Activations and the cache are not rounded to the checkpoint's scales, and the config gives the shapes.
NOT_NEEDED = re.compile(
    r".*(\.|_proj_)(input|output|activation|act)_(scale|global_scale|zero_point)"
    r"|.*\.(input_scale_ub|qscale_act|weight_shape|[qkv]_global_scale|k_proj\.k_bias|v_proj\.v_bias)"
)
_SCALE_ENDINGS = ("_scale_inv", "_scale", "_weight_scale", "_scales")
_MODULE_SCALES = ("scale", "qscale_weight")  # DeepSeek-V4's and Mistral's own


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def levels_name(files: SafetensorsWeights, name: str) -> str | None:
    """Returns the tensor that holds the levels, or None if there are floats."""
    packed = _first(files, f"{name}_packed", f"{name}_blocks", f"{module_of(name)}.qweight")
    return packed or (name if name in files and files.stored_dtype(name).itemsize == 1 else None)


def scale_name(files: SafetensorsWeights, name: str) -> str | None:
    module = module_of(name)
    if f"{module}.qweight" in files:
        return f"{module}.scales"
    found = _first(files, *(name + end for end in _SCALE_ENDINGS), *(f"{module}.{end}" for end in _MODULE_SCALES))
    # Beside floats, a tensor with one of the other names is a parameter of the model's own.
    is_certain = found in (f"{module}.weight_scale", f"{module}.weight_scale_inv")
    return found if found and (is_certain or levels_name(files, name)) else None


def global_scale_name(files: SafetensorsWeights, name: str) -> str | None:
    return _first(files, f"{name}_scale_2", f"{name}_weight_scale_2", f"{name}_global_scale")


def scaled_names(files: SafetensorsWeights, stored_names: Iterable[str]) -> list[str]:
    """Returns the name of each matrix or stack that has scales, and whose weights are among these tensors."""
    names = (re.sub(r"(_packed|_blocks)$", "", re.sub(r"\.qweight$", ".weight", name)) for name in stored_names)
    return [name for name in dict.fromkeys(names) if scale_name(files, name)]


def _first(files: SafetensorsWeights, *names: str) -> str | None:
    return next((name for name in names if name in files), None)
