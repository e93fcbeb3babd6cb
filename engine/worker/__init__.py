"""Executes the scheduler's steps."""
