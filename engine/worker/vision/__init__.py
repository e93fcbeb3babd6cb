"""Encodes images between steps, and caches their features."""
