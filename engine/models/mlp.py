"""A layer's second half: one MLP, or a mixture of experts."""

from torch import Tensor

from continuo.configs.model import Experts
from continuo.engine.models.loader import Loader
from continuo.kernels.quantize import Weight

# Each in every spelling that checkpoints have.
_BLOCKS, _ROUTERS = ("mlp", "block_sparse_moe"), ("gate", "router.layer", "router")
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Mlp:
    def __init__(self, load: Loader, prefix: str) -> None:
        shape, names = load.shape, load.layout.mlp_in
        self._activation = shape.activation
        each = (shape.intermediate_size << shape.activation.is_gated) // len(names)
        self._first = load.linear({f"{prefix}.{name}": each for name in names}, shape.hidden_size, shape.mlp_bias)
        last = {f"{prefix}.{load.layout.mlp_out}": shape.hidden_size}
        self._second = load.linear(last, shape.intermediate_size, shape.mlp_bias)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        return self._second(self._first(x, adapters), adapters, self._activation)


class Mixture:
    def __init__(self, load: Loader, prefix: str, experts: Experts) -> None:
        self._ops, self._experts, self._activation = load.ops, experts, load.shape.activation
        places = [(f"{prefix}.{block}", router) for block in _BLOCKS for router in _ROUTERS]
        block, router = next((place for place in places if ".".join(place) in load), places[0])
        self._router = load.router(f"{block}.{router}", experts.count, [".".join(place) for place in places])
        first, second = _read_experts(load, block, experts)
        self._stacks = load.stack(first), load.stack(second)

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        choices = self._ops.route(self._router(x, adapters), self._experts.per_token, self._experts.renormalizes)
        return self._ops.mix(x, choices, self._stacks, self._activation)


def _read_experts(load: Loader, block: str, experts: Experts) -> tuple[list[list[Weight]], list[list[Weight]]]:
    hidden, inner = load.shape.hidden_size, experts.intermediate_size
    for first, second in _STACKED:
        if f"{block}.{first}" in load:
            gates_and_ups = load.read(f"{block}.{first}", experts.count, 2 * inner, hidden)
            downs = load.read(f"{block}.{second}", experts.count, hidden, inner)
            return [[own] for own in gates_and_ups], [[own] for own in downs]
    *ins, out = next((names for names in _SEPARATE if f"{block}.experts.0.{names[0]}" in load), _SEPARATE[0])
    each = [f"{block}.experts.{index}" for index in range(experts.count)]
    return (
        [[load.read_matrix(f"{expert}.{name}", inner, hidden) for name in ins] for expert in each],
        [[load.read_matrix(f"{expert}.{out}", hidden, inner)] for expert in each],
    )
