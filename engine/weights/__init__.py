"""Reads and writes model tensors on disk, and builds a model of engine/models from them."""
