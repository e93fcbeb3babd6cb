"""What each layer keeps between steps. Layers declare it as they are built, and the worker allocates it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from continuo.configs.layers import AttentionSpec, MixerSpec, cache_group_of
from continuo.configs.model import ModelConfig
from continuo.kernels.ops import KVCache, Ops, StateCache

Cache = KVCache | StateCache


class KVSpec(NamedTuple):
    group: int  # an index into `ModelConfig.cache_groups`
    num_kv_heads: int
    head_dim: int
    latent_dim: int = 0

    def allocate(self, ops: Ops[Any], num_blocks: int) -> KVCache:
        return ops.new_kv_cache(num_blocks, self.num_kv_heads, self.head_dim, self.latent_dim)


class SlotSpec(NamedTuple):
    group: int
    size: int

    def allocate(self, ops: Ops[Any], num_blocks: int) -> StateCache:
        return ops.new_state_cache(num_blocks, self.size)


CacheSpec = KVSpec | SlotSpec


class CachePlan:
    """Collects one model's cache specs. A layer finds its cache by the index that it is given."""

    def __init__(self, model_config: ModelConfig) -> None:
        self.specs: list[CacheSpec] = []
        self.index_by_layer: dict[int, int] = {}  # of keys and values, for the layers that share them
        self._groups = model_config.cache_groups
        # If a prompt is computed in one step, no later step reads a layer's cache, so the next layer can reuse it.
        is_any_shared = any(
            isinstance(mixer, AttentionSpec) and mixer.shares_cache_with is not None for mixer in model_config.mixers
        )
        self._reuses = model_config.needs_whole_prompts and not is_any_shared

    def group_of(self, mixer: MixerSpec) -> int:
        group = cache_group_of(mixer)
        return self._groups.index(group) if group in self._groups else 0

    def add(self, spec: CacheSpec) -> int:
        if self._reuses and spec in self.specs:
            return self.specs.index(spec)
        self.specs.append(spec)
        return len(self.specs) - 1


def allocate_caches(ops: Ops[Any], specs: Sequence[CacheSpec], blocks_by_group: Sequence[int]) -> list[Cache]:
    return [spec.allocate(ops, blocks_by_group[spec.group]) for spec in specs]
