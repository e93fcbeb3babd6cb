"""Cuts a prompt into pieces that a text encoder can each read whole."""

import bisect
from collections.abc import Callable

_LONGEST_TOKEN = 16  # characters. It bounds the search, so a longer token only makes a piece end early


def prompt_pieces(text: str, count_tokens: Callable[[str], int], limit: int) -> list[str]:
    """Returns pieces of at most `limit` tokens, cut between words where it can. A text that fits is left whole."""
    if count_tokens(text) <= limit:
        return [text]
    pieces = []
    while text := text.lstrip():
        end = _fitting_length(text[: limit * _LONGEST_TOKEN], count_tokens, limit)
        if end < len(text):
            between_words = next((at for at in range(end, 0, -1) if text[at].isspace()), end)
            if count_tokens(text[:between_words]) <= limit:
                end = between_words
        pieces.append(text[:end])
        text = text[end:]
    return pieces


def _fitting_length(text: str, count_tokens: Callable[[str], int], limit: int) -> int:
    """Returns how many of the text's first characters fit in `limit` tokens, and at least 1."""
    lengths = range(1, len(text) + 1)
    return max(bisect.bisect_right(lengths, limit, key=lambda length: count_tokens(text[:length])), 1)
