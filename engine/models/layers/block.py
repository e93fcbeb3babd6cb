"""A transformer block: a norm, a mixer, a norm and a feed-forward network.

The decoder, the encoder and the vision tower all use it. They apply its two norms themselves, since they differ in
whether a norm comes before or after its half of the block.
"""

from torch import Tensor

from continuo.engine.models.layers.attention import SelfAttention
from continuo.engine.models.layers.mlp import MLP
from continuo.engine.models.layers.moe import MoE
from continuo.engine.models.layers.rope import rope_table
from continuo.engine.models.loader import Loader
from continuo.engine.models.model import ModelState, Routes
from continuo.kernels.ops import Batch, KVCache, Norm


class Block:
    def __init__(self, loader: Loader, layer_index: int) -> None:
        names = loader.names
        prefix = f"{names.layers}.{layer_index}"
        self._ops = loader.ops
        self.mixer_norm = loader.norm(f"{prefix}.{names.attention_norm}")
        self.mixer = SelfAttention(loader, prefix, layer_index)
        self.ffn_norm = loader.norm(f"{prefix}.{names.mlp_norm}")
        has_experts = loader.model_config.experts_in(layer_index)
        self._ffn = MoE(loader, prefix, layer_index) if has_experts else MLP(loader, prefix)
        self._mixer_output_norm: Norm | None = None
        self._ffn_output_norm: Norm | None = None
        if names.output_norms:
            after_mixer, after_ffn = names.output_norms
            self._mixer_output_norm = loader.norm(f"{prefix}.{after_mixer}")
            self._ffn_output_norm = loader.norm(f"{prefix}.{after_ffn}")

    def mix(self, x: Tensor, batch: Batch, cache: KVCache, state: ModelState, adapters: Tensor | None) -> Tensor:
        """Mixes the tokens of each sequence. After this call, each token is computed on its own."""
        return self.mixer.mix(x, batch, cache, state, adapters)

    def project(self, mixed: Tensor, adapters: Tensor | None) -> Tensor:
        """Returns the first half's update of the hidden state."""
        return self._normalize(self.mixer.project(mixed, adapters), self._mixer_output_norm)

    def ffn(self, x: Tensor, adapters: Tensor | None, routes: Routes | None = None) -> Tensor:
        """Returns the second half's update of the hidden state."""
        return self._normalize(self._ffn(x, adapters, routes), self._ffn_output_norm)

    def _normalize(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self._ops.norm(update, None, norm)


class Blocks(list[Block]):
    """All of a model's blocks, in order."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(Block(loader, index) for index in range(loader.model_config.num_layers))
        self._model_config = loader.model_config
        self._ops = loader.ops
        self._num_kv_heads = loader.tp.num_kv_heads(loader.model_config)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        """Allocates the KV caches and the RoPE tables. `num_blocks` counts KV blocks."""
        head_dim = self._model_config.head_dim
        # If a prompt is computed in one step, no later step reads its keys, so all layers reuse one cache.
        num_caches = 1 if self._model_config.needs_whole_prompts else len(self)
        caches = [self._ops.new_kv_cache(num_blocks, self._num_kv_heads, head_dim) for _ in range(num_caches)]
        ropes = {block.mixer.rope for block in self}
        tables = {rope: rope_table(rope, head_dim, max_model_len).to(self._ops.device) for rope in ropes}
        return ModelState(caches, tables)
