"""Typed settings and model shapes."""
