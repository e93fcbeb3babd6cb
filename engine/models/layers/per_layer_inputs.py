"""Gemma 4's per-layer inputs: each layer ends by mixing in an embedding of the token that is its alone."""

import torch
from torch import Tensor

from continuo.configs.layers import Activation, MLPSpec, MoESpec
from continuo.configs.vision import Gemma4Design
from continuo.engine.models.loader import Loader, Part
from continuo.engine.models.model import ForwardPass

_COPY = Activation("identity", is_gated=False)  # in the type that a matrix product takes


class PerLayerInputs:
    """Every rank has the whole of these."""

    def __init__(self, loader: Loader) -> None:
        model_config = loader.model_config
        self._ops = loader.ops
        size = model_config.per_layer_input_size
        table = loader.read("embed_tokens_per_layer.weight", model_config.vocab_size, len(model_config.layers) * size)
        self._layers = [_LayerInput(loader, index, part) for index, part in enumerate(torch.split(table, size, dim=1))]

    def keep(self, embeddings: Tensor) -> Tensor:
        """Returns the copy of the model's input that `update` needs."""
        return self._ops.activate(embeddings, _COPY)

    def update(self, layer_index: int, embeddings: Tensor, forward: ForwardPass) -> Tensor:
        """Returns what a layer adds to the residual last."""
        return self._layers[layer_index](embeddings, forward)


class _LayerInput:
    def __init__(self, loader: Loader, layer_index: int, table: Tensor) -> None:
        model_config = loader.model_config
        prefix = loader.layer(layer_index)
        hidden = model_config.hidden_size
        size = table.shape[1]
        ffn = model_config.layers[layer_index].ffn
        assert isinstance(ffn, MLPSpec | MoESpec)
        self._ops = loader.ops
        self._function = (ffn.expert if isinstance(ffn, MoESpec) else ffn).activation.function
        vision = model_config.vision
        if vision and isinstance(vision.design, Gemma4Design):
            table = table.clone()
            table[vision.token_id] = table[vision.design.pad_token_id]
        self._table = loader.table(table)
        rows = layer_index * size + torch.arange(size)
        self._input_proj = loader.linear(
            [Part("per_layer_model_projection", len(model_config.layers) * size, rows)], hidden
        )
        # The embedding and the projection are added, and divided by sqrt(2). The projection's own factor of
        # 1 / sqrt(hidden) comes before its norm, so it only scales the eps.
        self._table_scale = (size / 2) ** 0.5
        self._input_norm = loader.norm("per_layer_projection_norm", size, 0.5**0.5, model_config.norm_eps * hidden)
        self._gate_proj = loader.linear([Part(f"{prefix}.per_layer_input_gate", size)], hidden)
        self._out_proj = loader.linear([Part(f"{prefix}.per_layer_projection", hidden)], size)
        self._out_norm = loader.norm(f"{prefix}.post_per_layer_input_norm")

    def __call__(self, embeddings: Tensor, forward: ForwardPass) -> Tensor:
        ops = self._ops
        adapters = forward.adapters
        projected = ops.norm(self._input_proj(embeddings, adapters), None, self._input_norm)
        inputs = ops.add(projected, ops.embed(self._table, forward.batch, self._table_scale))
        gates = self._gate_proj(ops.activate(forward.residual, _COPY), adapters)
        return ops.norm(self._out_proj(ops.gate(inputs, gates, self._function), adapters), None, self._out_norm)
