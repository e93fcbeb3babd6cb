"""Runs the managers and the model."""
