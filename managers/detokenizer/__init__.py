"""Turns sampled token ids into text."""
