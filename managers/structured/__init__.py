"""Structured output: from what a request asks for to the tokens that each step may sample."""
