"""Moves rows of tensors between processes. It knows nothing of what they mean."""
