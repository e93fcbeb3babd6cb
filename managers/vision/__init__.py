"""Images in prompts: their sizes, their tokens and their positions."""
