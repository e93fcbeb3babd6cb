"""Caches images' features by key. The least recently used are evicted first, and none while it is pinned."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from torch import Tensor

CACHE_BYTES = 256 << 20


class EncoderCache:
    def __init__(self) -> None:
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()
        self._pins: Counter[bytes] = Counter()
        self._num_bytes = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._features

    def __getitem__(self, key: bytes) -> Tensor:
        self._features.move_to_end(key)
        return self._features[key]

    def add(self, key: bytes, features: Tensor) -> None:
        """Stores features, unless the key has some already. It evicts nothing."""
        if key not in self._features:
            self._features[key] = features
            self._num_bytes += features.nbytes

    def pin(self, keys: Iterable[bytes]) -> None:
        """Protects these keys' features from eviction. They need not be here yet."""
        self._pins.update(keys)

    def unpin(self, keys: Iterable[bytes]) -> None:
        self._pins -= Counter(keys)

    def evict_to_fit(self) -> bool:
        """Evicts unpinned features until the cache is within its size, and returns whether it is."""
        if self._num_bytes <= CACHE_BYTES:
            return True
        for key in [key for key in self._features if key not in self._pins]:
            self._num_bytes -= self._features.pop(key).nbytes
            if self._num_bytes <= CACHE_BYTES:
                return True
        return False
