"""Guesses at a sequence's next tokens, so that one step can confirm several."""
