"""Reads a checkpoint's vision tower, and how its processor prepares images. Each family has a file."""
