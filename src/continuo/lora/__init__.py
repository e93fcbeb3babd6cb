"""Holds `request`, as in vLLM."""
