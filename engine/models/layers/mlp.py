"""The dense feed-forward network, with or without a gate."""

from torch import Tensor

from continuo.engine.models.loader import Loader
from continuo.engine.models.model import Routes


class MLP:
    def __init__(self, loader: Loader, prefix: str) -> None:
        model_config = loader.model_config
        names = loader.names
        inner = model_config.intermediate_size
        self._ops = loader.ops
        self._tp = loader.tp
        self._activation = model_config.activation
        self._intermediate_size = inner
        groups = 2 if model_config.activation.is_gated else 1  # a gate's rows come before the up projection's
        outputs = {f"{prefix}.{name}": groups * inner // len(names.mlp_in) for name in names.mlp_in}
        self._up_proj = loader.linear(
            outputs, model_config.hidden_size, model_config.mlp_bias, loader.tp.rows(inner, groups)
        )
        self._down_proj = loader.gathered_linear(
            f"{prefix}.{names.mlp_out}", model_config.hidden_size, inner, model_config.mlp_bias
        )

    def __call__(self, x: Tensor, adapters: Tensor | None, routes: Routes | None) -> Tensor:
        up = self._up_proj(x, adapters)
        if self._tp.size == 1:
            return self._down_proj(up, adapters, self._activation)
        activated = self._ops.activate(up, self._activation)  # before the all-gather, so that half as much travels
        return self._down_proj(self._tp.all_gather(self._ops, activated, self._intermediate_size), adapters)
