"""The flags of vLLM and SGLang that are not settings here, and what becomes of each."""
