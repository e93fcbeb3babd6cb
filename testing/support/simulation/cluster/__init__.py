"""Simulates an engine: the cluster controller, its workers and their detokenizers."""
