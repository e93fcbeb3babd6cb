"""A transformer layer, as the decoder, the encoder and the vision tower all have it."""

import torch
from torch import Tensor

from continuo.engine.models.layers.mlp import Mlp, MoE
from continuo.engine.models.layers.rope import qkv_order, rope_table
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState, Routes
from continuo.kernels.ops import Batch, KVCache, QKNorm


class Layer:
    def __init__(self, load: Loader, index: int) -> None:
        shape, layout, self._ops, self._shards = load.shape, load.layout, load.ops, load.shards
        prefix, hidden = f"{layout.layers}.{index}", shape.hidden_size
        self._kind = shape.attention(index)
        self.rope = (self._kind.window and shape.window_rope) or shape.rope
        self.attention_norm = load.norm(f"{prefix}.{layout.attention_norm}")
        queries, keys = shape.num_heads * shape.head_dim, shape.num_kv_heads * shape.head_dim
        sizes = (queries, keys, keys) if len(layout.qkv) == 3 else (queries + 2 * keys,)
        outputs = {f"{prefix}.{name}": size for name, size in zip(layout.qkv, sizes, strict=True)}
        self._qkv = load.linear(outputs, hidden, shape.qkv_bias, load.shards.qkv_rows(shape, qkv_order(shape)))
        self._attended_width = queries
        self._head_norm = None
        if shape.qk_norm:
            both = [load.gains(f"{prefix}.self_attn.{name}", shape.head_dim) for name in ("q_norm", "k_norm")]
            self._head_norm = QKNorm(load.ops.pack_vector(torch.cat(both)), shape.norm_eps)
        out = f"{prefix}.{layout.attention_out}"
        self._attention_out = load.joined_linear(out, hidden, queries, shape.attention_out_bias)
        self.mlp_norm = load.norm(f"{prefix}.{layout.mlp_norm}")
        experts = shape.experts_in(index)
        self._mlp = MoE(load, prefix, experts, shape.expert_layers.index(index)) if experts else Mlp(load, prefix)
        self._output_norms = [load.norm(f"{prefix}.{name}") for name in layout.output_norms or ()]

    def attend(self, x: Tensor, batch: Batch, cache: KVCache, state: ModelState, adapters: Tensor | None) -> Tensor:
        qkv = self._qkv(x, adapters)
        rope_rows = state.long_rope_rows if self.rope.long_frequencies else None
        self._ops.rope_and_cache(qkv, state.ropes[self.rope], cache, batch, self._head_norm, rope_rows)
        return self._ops.attention(qkv, cache, batch, self._kind)

    def project(self, attended: Tensor, adapters: Tensor | None) -> Tensor:
        attended = self._shards.join(self._ops, attended, self._attended_width)
        return self._finished(self._attention_out(attended, adapters), 0)

    def mlp(self, x: Tensor, adapters: Tensor | None, routes: Routes | None = None) -> Tensor:
        return self._finished(self._mlp(x, adapters, routes), 1)

    def _finished(self, result: Tensor, half: int) -> Tensor:
        return self._ops.norm(result, None, self._output_norms[half]) if self._output_norms else result


class Layers(list[Layer]):
    def __init__(self, load: Loader) -> None:
        super().__init__(Layer(load, index) for index in range(load.shape.num_layers))
        self._shape, self._ops, self._kv_heads = load.shape, load.ops, load.shards.num_kv_heads(load.shape)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        """Where no later step reads a key, the layers take turns with one cache."""
        shape, ops = self._shape, self._ops
        count = 1 if shape.needs_whole_prompts else len(self)
        caches = [ops.new_kv_cache(num_blocks, self._kv_heads, shape.head_dim) for _ in range(count)]
        ropes = {layer.rope for layer in self}
        return ModelState(caches, {own: rope_table(own, shape.head_dim, max_model_len).to(ops.device) for own in ropes})
