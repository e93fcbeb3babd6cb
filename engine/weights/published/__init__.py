"""Turns the tensors of checkpoints that were published quantised into the layouts of kernels/layouts.py."""
