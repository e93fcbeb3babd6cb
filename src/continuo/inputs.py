"""The forms of a prompt, at the path that vLLM's scripts import them from."""

from continuo.entrypoints.offline.params import TextPrompt, TokensPrompt

__all__ = ["TextPrompt", "TokensPrompt"]
