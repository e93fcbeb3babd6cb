"""Runs a scheduled step on the model, and samples its tokens."""
