"""The parts of `LLM`, which gives `Engine` the calls, defaults and results of vLLM's offline API."""
