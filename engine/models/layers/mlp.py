"""The dense feed-forward network, with or without a gate."""

from torch import Tensor

from continuo.configs.layers import MLPSpec
from continuo.engine.models.families.names import MLPNames
from continuo.engine.models.loader import Loader, Part
from continuo.engine.models.model import ForwardPass
from continuo.engine.models.widths import hidden_importance
from continuo.kernels.quantize import as_floats


class MLP:
    """A `FeedForward`."""

    def __init__(self, loader: Loader, spec: MLPSpec, prefix: str, names: MLPNames) -> None:
        hidden = loader.model_config.hidden_size
        inner = spec.intermediate_size
        self._ops = loader.ops
        self._tp = loader.tp
        self._spec = spec
        # A gate's rows come before the up projection's, in one matrix or in two.
        groups = (2 if spec.activation.is_gated else 1) // len(names.inputs)
        parts = [Part(f"{prefix}.{name}", groups * inner, loader.tp.rows(inner, groups)) for name in names.inputs]
        self._up_proj = loader.linear(parts, hidden, spec.has_bias)
        importance = None
        if loader.uses_importance:  # from whole matrices, so that every rank rounds as a lone one would
            wholes = [as_floats(loader.read_matrix(part.module, part.outputs, hidden)) for part in parts]
            importance = hidden_importance(wholes, inner)
        self._down_proj = loader.gathered_linear(f"{prefix}.{names.output}", hidden, inner, spec.has_bias, importance)

    def __call__(self, x: Tensor, forward: ForwardPass) -> Tensor:
        adapters = forward.adapters
        activation = self._spec.activation
        up = self._up_proj(x, adapters)
        if self._tp.size == 1:
            return self._down_proj(up, adapters, activation)
        activated = self._ops.activate(up, activation)  # before the all-gather, so that half as much travels
        return self._down_proj(self._tp.all_gather(self._ops, activated, self._spec.intermediate_size), adapters)
