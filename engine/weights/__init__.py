"""Reads and writes model tensors on disk."""
