"""The feed-forward network as a mixture of experts."""

from torch import Tensor

from continuo.configs.layers import MoESpec
from continuo.engine.models.layers.experts import load_experts
from continuo.engine.models.layers.mlp import MLP
from continuo.engine.models.loader import Loader, Part
from continuo.engine.models.model import ForwardPass
from continuo.kernels.ops import Norm


class RoutedExperts:
    """A router and its experts. Every rank holds a shard of every expert."""

    def __init__(self, loader: Loader, spec: MoESpec, layer_index: int) -> None:
        names = loader.names.experts
        hidden = loader.model_config.hidden_size
        self._ops = loader.ops
        self._tp = loader.tp
        self._spec = spec
        self._moe_index = list(loader.model_config.experts_by_layer).index(layer_index)

        modules = [".".join(filter(None, [loader.layer(layer_index), module])) for module in names.modules]
        module_of_router = {f"{module}.{router}": module for module in modules for router in names.routers}
        router = loader.first_stored(list(module_of_router))
        moe = module_of_router[router]
        self._router = loader.router(router, spec.num_experts, spec.has_router_bias, aliases=list(module_of_router))
        self._choice_bias = (
            loader.vector(f"{moe}.{names.choice_bias}", spec.num_experts) if spec.has_choice_bias else None
        )
        self._scales = loader.vector(f"{moe}.{names.scales}", spec.num_experts) if names.scales else None
        self._matrices = load_experts(loader, spec, moe)
        self._latent_projections = None
        if spec.latent_size:
            has_bias = bool(spec.shared_expert and spec.shared_expert.has_bias)
            self._latent_projections = (
                loader.gathered_linear(f"{moe}.fc1_latent_proj", spec.latent_size, hidden, has_bias),
                loader.gathered_linear(f"{moe}.fc2_latent_proj", hidden, spec.latent_size, has_bias),
            )

    def __call__(self, x: Tensor, router_input: Tensor, forward: ForwardPass) -> Tensor:
        logits = self._router(router_input, forward.adapters)
        choices = self._ops.topk_router(logits, self._spec.routing, self._choice_bias, self._scales)
        forward.write_output("routed_experts", self._moe_index, choices)
        if not self._latent_projections:
            return self._run_experts(x, choices)
        narrow, widen = self._latent_projections
        return widen(self._run_experts(narrow(x, forward.adapters), choices), forward.adapters)

    def _run_experts(self, x: Tensor, choices: Tensor) -> Tensor:
        all_gather = self._all_gather_hidden if self._tp.size > 1 else None
        out = self._ops.grouped_mlp(x, choices, self._matrices, self._spec.expert.activation, all_gather=all_gather)
        return self._tp.all_gather(self._ops, out, x.shape[1])

    def _all_gather_hidden(self, hidden: Tensor) -> Tensor:
        expert = self._spec.expert
        groups = (2 if expert.activation.is_gated else 1) * self._spec.routing.top_k
        return self._tp.all_gather(self._ops, hidden, expert.intermediate_size, groups)


class MoE:
    """A `FeedForward` of routed experts, and any shared one."""

    def __init__(self, loader: Loader, spec: MoESpec, layer_index: int) -> None:
        prefix = loader.layer(layer_index)
        names = loader.names.experts
        self._ops = loader.ops
        self._routed = RoutedExperts(loader, spec, layer_index)
        self._shared = MLP(loader, spec.shared_expert, prefix, names.shared) if spec.shared_expert else None
        self._shared_gate = None
        if names.shared_gate:
            part = Part(f"{prefix}.{names.shared_gate}", 1)
            self._shared_gate = loader.linear([part], loader.model_config.hidden_size, is_exact=True)

    def __call__(self, x: Tensor, forward: ForwardPass) -> Tensor:
        routed = self._routed(x, x, forward)
        if not self._shared:
            return routed
        shared = self._shared(x, forward)
        if self._shared_gate:
            shared = self._ops.gate(shared, self._shared_gate(x, forward.adapters), "sigmoid")
        return self._ops.add(routed, shared)


class NormedMoE:
    """Gemma 4's `FeedForward`: the router, the routed experts and the shared one each have norms of their own."""

    def __init__(self, loader: Loader, spec: MoESpec, layer_index: int) -> None:
        assert spec.shared_expert
        prefix = loader.layer(layer_index)
        hidden = loader.model_config.hidden_size
        self._ops = loader.ops
        self._routed = RoutedExperts(loader, spec, layer_index)
        self._shared = MLP(loader, spec.shared_expert, prefix, loader.names.mlp)
        router_weight = loader.read(f"{prefix}.router.scale", hidden).float() * hidden**-0.5
        self._router_norm = Norm(loader.ops.pack_vector(router_weight), loader.model_config.norm_eps)
        self._routed_input_norm = loader.norm(f"{prefix}.pre_feedforward_layernorm_2")
        self._routed_output_norm = loader.norm(f"{prefix}.post_feedforward_layernorm_2")
        self._shared_output_norm = loader.norm(f"{prefix}.post_feedforward_layernorm_1")

    def __call__(self, x: Tensor, forward: ForwardPass) -> Tensor:
        ops = self._ops
        routed_input = ops.norm(forward.residual, None, self._routed_input_norm)
        routed = self._routed(routed_input, ops.norm(forward.residual, None, self._router_norm), forward)
        shared = ops.norm(self._shared(x, forward), None, self._shared_output_norm)
        return ops.add(ops.norm(routed, None, self._routed_output_norm), shared)
