"""Images' features, by key. The least recently used go first, and none goes while it is pinned."""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from torch import Tensor

CACHE_BYTES = 256 << 20


class EncoderCache:
    def __init__(self) -> None:
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()
        self._pins: Counter[bytes] = Counter()
        self._bytes = 0

    def __contains__(self, key: bytes) -> bool:
        return key in self._features

    def __getitem__(self, key: bytes) -> Tensor:
        self._features.move_to_end(key)
        return self._features[key]

    def add(self, key: bytes, features: Tensor) -> None:
        if self._features.setdefault(key, features) is features:
            self._bytes += features.nbytes

    def pin(self, keys: Iterable[bytes]) -> None:
        """They need not be here yet."""
        self._pins.update(keys)

    def unpin(self, keys: Iterable[bytes]) -> None:
        self._pins -= Counter(keys)

    def make_room(self) -> bool:
        for key in [key for key in self._features if key not in self._pins] if self._bytes > CACHE_BYTES else ():
            if self._bytes > CACHE_BYTES:
                self._bytes -= self._features.pop(key).nbytes
        return self._bytes <= CACHE_BYTES
