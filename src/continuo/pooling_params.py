"""`PoolingParams`, at the path that vLLM's scripts import it from."""

from continuo.entrypoints.offline.params import PoolingParams

__all__ = ["PoolingParams"]
