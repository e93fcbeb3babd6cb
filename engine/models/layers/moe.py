"""The feed-forward network as a mixture of experts."""

from torch import Tensor

from continuo.configs.model import Experts
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import Routes
from continuo.kernels.quantize import Weight

# One family's checkpoints differ in these names, by the version of transformers that saved them.
_MOE_NAMES = ("mlp", "block_sparse_moe")
_ROUTER_NAMES = ("gate", "router.layer", "router")
_STACKED_NAMES = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
_SEPARATE_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))

_ExpertMatrices = list[list[Weight]]  # for each expert, the parts of one fused matrix


class MoE:
    """Every rank holds a shard of every expert."""

    def __init__(self, loader: Loader, prefix: str, layer_index: int) -> None:
        experts = loader.model_config.experts
        assert experts
        self._ops = loader.ops
        self._tp = loader.tp
        self._experts = experts
        self._activation = loader.model_config.activation
        self._moe_index = loader.model_config.expert_layers.index(layer_index)

        moe_of_router = {
            f"{prefix}.{moe}.{router}": f"{prefix}.{moe}" for moe in _MOE_NAMES for router in _ROUTER_NAMES
        }
        routers = list(moe_of_router)
        router = next((name for name in routers if name in loader), routers[0])
        self._router = loader.router(router, experts.count, aliases=routers)

        moe = moe_of_router[router]
        gate_ups, downs = _read_stacked(loader, moe, experts) or _read_separate(loader, moe, experts)
        modules = [f"{moe}.experts.0.{name}" for names in _SEPARATE_NAMES for name in names]
        self._matrices = (loader.matrix_group(gate_ups, modules), loader.matrix_group(downs, modules))

    def __call__(self, x: Tensor, adapters: Tensor | None, routes: Routes | None) -> Tensor:
        ops = self._ops
        choices = ops.topk_router(self._router(x, adapters), self._experts.per_token, self._experts.renormalizes)
        if routes:
            routes.record(ops, self._moe_index, choices)
        all_gather = self._all_gather_gate_up if self._tp.size > 1 else None
        out = ops.grouped_mlp(x, choices, self._matrices, self._activation, all_gather=all_gather)
        return self._tp.all_gather(ops, out, x.shape[1])

    def _all_gather_gate_up(self, gate_up: Tensor) -> Tensor:
        experts = self._experts
        return self._tp.all_gather(self._ops, gate_up, experts.intermediate_size, groups=2 * experts.per_token)


def _read_stacked(loader: Loader, moe: str, experts: Experts) -> tuple[_ExpertMatrices, _ExpertMatrices] | None:
    """Reads experts that are stored as two 3-D tensors. Returns None if the checkpoint has them apart."""
    hidden = loader.model_config.hidden_size
    inner = experts.intermediate_size
    for gate_up, down in _STACKED_NAMES:
        if f"{moe}.{gate_up}" in loader:
            gate_ups = loader.read(f"{moe}.{gate_up}", experts.count, 2 * inner, hidden, rows=loader.tp.rows(inner, 2))
            downs = loader.read(f"{moe}.{down}", experts.count, hidden, inner, rows=loader.tp.rows(hidden))
            return [[matrix] for matrix in gate_ups], [[matrix] for matrix in downs]
    return None


def _read_separate(loader: Loader, moe: str, experts: Experts) -> tuple[_ExpertMatrices, _ExpertMatrices]:
    """Reads experts that are stored as three matrices each."""
    hidden = loader.model_config.hidden_size
    inner = experts.intermediate_size
    stored_names = (names for names in _SEPARATE_NAMES if f"{moe}.experts.0.{names[0]}" in loader)
    gate, up, down = next(stored_names, _SEPARATE_NAMES[0])
    prefixes = [f"{moe}.experts.{index}" for index in range(experts.count)]
    gate_ups = [
        [loader.read_matrix(f"{expert}.{name}", inner, hidden, loader.tp.rows(inner)) for name in (gate, up)]
        for expert in prefixes
    ]
    downs = [[loader.read_matrix(f"{expert}.{down}", hidden, inner, loader.tp.rows(hidden))] for expert in prefixes]
    return gate_ups, downs
