"""`LoRARequest`, at the path that vLLM's scripts import it from."""

from continuo.entrypoints.offline.adapters import LoRARequest

__all__ = ["LoRARequest"]
