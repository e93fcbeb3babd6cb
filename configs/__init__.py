"""Typed settings and model configs."""
