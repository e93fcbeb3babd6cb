"""`Logprob`, at the path that vLLM's scripts import it from."""

from continuo.managers.outputs import Logprob

__all__ = ["Logprob"]
