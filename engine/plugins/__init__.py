"""Finds plugins, and holds the built-in ones."""
