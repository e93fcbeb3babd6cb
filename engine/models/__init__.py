"""Architectures, written against the ops in continuo.kernels."""
