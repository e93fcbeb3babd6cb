"""What `LLM.beam_search` returns, at the path that vLLM's scripts import it from."""

from continuo.entrypoints.offline.beam_search import BeamSearchOutput, BeamSearchSequence

__all__ = ["BeamSearchOutput", "BeamSearchSequence"]
