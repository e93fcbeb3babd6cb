"""Finds a checkpoint and reads what it says about itself."""
