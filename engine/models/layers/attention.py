"""Self-attention over the paged KV cache, with grouped queries and RoPE."""

import torch
from torch import Tensor

from continuo.engine.models.layers.linear import Linear
from continuo.engine.models.layers.rope import qkv_order
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState
from continuo.kernels.ops import Batch, KVCache, QKNorm


class SelfAttention:
    """A block's mixer. Its output projection is a separate call, so that a caller can drop tokens in between."""

    def __init__(self, loader: Loader, prefix: str, layer_index: int) -> None:
        model_config = loader.model_config
        self._ops = loader.ops
        self._tp = loader.tp
        self._kind = model_config.attention(layer_index)
        self.rope = model_config.window_rope if self._kind.window and model_config.window_rope else model_config.rope
        self._query_width = model_config.num_heads * model_config.head_dim
        self._qkv_proj = _load_qkv(loader, prefix)
        self._qk_norm = _load_qk_norm(loader, prefix) if model_config.qk_norm else None
        self._out_proj = loader.gathered_linear(
            f"{prefix}.{loader.names.attention_out}",
            model_config.hidden_size,
            self._query_width,
            model_config.attention_out_bias,
        )

    def mix(self, x: Tensor, batch: Batch, cache: KVCache, state: ModelState, adapters: Tensor | None) -> Tensor:
        """Writes the tokens' keys and values to the cache, and returns the outputs of this rank's heads."""
        qkv = self._qkv_proj(x, adapters)
        rope_rows = state.long_rope_rows if self.rope.long_frequencies else None
        self._ops.rope_and_cache(qkv, state.ropes[self.rope], cache, batch, self._qk_norm, rope_rows)
        return self._ops.attention(qkv, cache, batch, self._kind)

    def project(self, mixed: Tensor, adapters: Tensor | None) -> Tensor:
        """Turns the result of `mix` into an update of the hidden state."""
        return self._out_proj(self._tp.all_gather(self._ops, mixed, self._query_width), adapters)


def _load_qkv(loader: Loader, prefix: str) -> Linear:
    model_config = loader.model_config
    query_width = model_config.num_heads * model_config.head_dim
    kv_width = model_config.num_kv_heads * model_config.head_dim
    is_fused = len(loader.names.qkv) == 1
    widths = [query_width + 2 * kv_width] if is_fused else [query_width, kv_width, kv_width]
    outputs = {f"{prefix}.{name}": width for name, width in zip(loader.names.qkv, widths, strict=True)}
    rows = loader.tp.qkv_rows(model_config, qkv_order(model_config))
    return loader.linear(outputs, model_config.hidden_size, model_config.qkv_bias, rows)


def _load_qk_norm(loader: Loader, prefix: str) -> QKNorm:
    weights = [loader.norm_weight(f"{prefix}.{name}", loader.model_config.head_dim) for name in loader.names.qk_norms]
    return QKNorm(loader.ops.pack_vector(torch.cat(weights)), loader.model_config.norm_eps)
