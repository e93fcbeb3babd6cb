"""Fetching, decoding and cutting images."""
