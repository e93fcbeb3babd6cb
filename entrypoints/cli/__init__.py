"""The continuo command."""
