"""Pins the files that a server starts with, so that every later load reads the same contents."""
