"""Turns conversations into prompts, and the text of a reply into reasoning, an answer and tool calls."""
