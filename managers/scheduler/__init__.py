"""Decides which tokens each step computes, and where their keys and values live."""
