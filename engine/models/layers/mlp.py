"""A layer's second half: one MLP, or a mixture of experts."""

from torch import Tensor

from continuo.configs.model import Experts
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import Routes
from continuo.kernels.quantize import Weight

# Each in every spelling that checkpoints have.
_BLOCKS, _ROUTERS = ("mlp", "block_sparse_moe"), ("gate", "router.layer", "router")
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Mlp:
    def __init__(self, load: Loader, prefix: str) -> None:
        shape, names, groups = load.shape, load.layout.mlp_in, 1 + load.shape.activation.is_gated
        self._ops, self._shards, self._activation = load.ops, load.shards, shape.activation
        self._inner = inner = shape.intermediate_size
        outputs = {f"{prefix}.{name}": groups * inner // len(names) for name in names}
        self._first = load.linear(outputs, shape.hidden_size, shape.mlp_bias, load.shards.rows(inner, groups))
        self._second = load.joined_linear(f"{prefix}.{load.layout.mlp_out}", shape.hidden_size, inner, shape.mlp_bias)

    def __call__(self, x: Tensor, adapters: Tensor | None, routes: Routes | None) -> Tensor:
        if self._shards.size == 1:
            return self._second(self._first(x, adapters), adapters, self._activation)
        hidden = self._ops.activate(self._first(x, adapters), self._activation)  # first, so that half as much travels
        return self._second(self._shards.join(self._ops, hidden, self._inner), adapters)


class MoE:
    def __init__(self, load: Loader, prefix: str, experts: Experts, place: int) -> None:
        """`place` counts the mixtures before it."""
        self._ops, self._shards, self._experts, self._activation = load.ops, load.shards, experts, load.shape.activation
        self._place = place
        places = [(f"{prefix}.{block}", router) for block in _BLOCKS for router in _ROUTERS]
        block, router = next((place for place in places if ".".join(place) in load), places[0])
        self._router = load.router(f"{block}.{router}", experts.count, [".".join(place) for place in places])
        first, second = _read_experts(load, block, experts)
        modules = [f"{block}.experts.0.{name}" for names in _SEPARATE for name in names]
        self._stacks = load.stack(first, modules), load.stack(second, modules)

    def __call__(self, x: Tensor, adapters: Tensor | None, routes: Routes | None) -> Tensor:
        ops, shards, experts = self._ops, self._shards, self._experts
        choices = ops.topk_router(self._router(x, adapters), experts.per_token, experts.renormalizes)
        if routes:
            routes.note(ops, self._place, choices)

        def join(hidden: Tensor) -> Tensor:
            return shards.join(ops, hidden, experts.intermediate_size, groups=2 * experts.per_token)

        out = ops.grouped_mlp(x, choices, self._stacks, self._activation, join=join if shards.size > 1 else None)
        return shards.join(ops, out, x.shape[1])


def _read_experts(load: Loader, block: str, experts: Experts) -> tuple[list[list[Weight]], list[list[Weight]]]:
    hidden, inner, rows = load.shape.hidden_size, experts.intermediate_size, load.shards.rows
    for first, second in _STACKED:
        if f"{block}.{first}" in load:
            gates_and_ups = load.read(f"{block}.{first}", experts.count, 2 * inner, hidden, rows=rows(inner, 2))
            downs = load.read(f"{block}.{second}", experts.count, hidden, inner, rows=rows(hidden))
            return [[own] for own in gates_and_ups], [[own] for own in downs]
    *ins, out = next((names for names in _SEPARATE if f"{block}.experts.0.{names[0]}" in load), _SEPARATE[0])
    each = [f"{block}.experts.{index}" for index in range(experts.count)]
    return (
        [[load.read_matrix(f"{expert}.{name}", inner, hidden, rows(inner)) for name in ins] for expert in each],
        [[load.read_matrix(f"{expert}.{out}", hidden, inner, rows(hidden))] for expert in each],
    )
