"""Rules that ban or force a sequence's next token, given the tokens before it."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_MOST_LEADING_SPACES = 3  # tokens before a reasoning's opening


class ThinkingBudget(msgspec.Struct, frozen=True, array_like=True):
    tokens: int
    opening_ids: tuple[int, ...]  # none if the prompt has opened the reasoning
    closing_ids: tuple[int, ...]


class TokenRules(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One request's rules. A length counts the prompt, and is the sequence's length before the token in question."""

    suppressed: tuple[int, ...] = ()
    suppressed_at: tuple[tuple[int, tuple[int, ...]], ...] = ()  # a length, and token ids
    forced_at: tuple[tuple[int, tuple[int, ...]], ...] = ()  # likewise; the last that applies wins
    bad_words: tuple[tuple[int, ...], ...] = ()  # each of two tokens or more
    no_repeat_ngram_size: int = 0
    thinking: ThinkingBudget | None = None


class TokenLimits(NamedTuple):
    forced: Sequence[int]  # if there are any, the token is one of them
    banned: Sequence[int]


def token_limits(rules: TokenRules, token_ids: Sequence[int], prompt_length: int) -> TokenLimits:
    """Returns the tokens that the rules force or ban after `token_ids`."""
    length = len(token_ids)
    if rules.thinking and (closing := _closing_left(rules.thinking, token_ids, prompt_length)):
        return TokenLimits(closing[:1], ())
    if forced := dict(rules.forced_at).get(length):
        return TokenLimits(forced, ())
    banned = [*rules.suppressed, *dict(rules.suppressed_at).get(length, ())]
    for word in rules.bad_words:
        if word[-2] == token_ids[-1] and tuple(token_ids[1 - len(word) :]) == word[:-1]:
            banned.append(word[-1])
    if 0 < rules.no_repeat_ngram_size <= length:
        banned += _repeating(token_ids, rules.no_repeat_ngram_size)
    return TokenLimits((), banned)


def _closing_left(budget: ThinkingBudget, token_ids: Sequence[int], prompt_length: int) -> tuple[int, ...]:
    """Returns what the reasoning's closing still lacks, if the budget has been used up."""
    if len(token_ids) - prompt_length < budget.tokens:
        return ()
    opening = budget.opening_ids
    starts = range(prompt_length, prompt_length + _MOST_LEADING_SPACES + 1)
    opened = next((at for at in starts if tuple(token_ids[at : at + len(opening)]) == opening), None)
    if opened is None:
        return ()
    start = opened + len(opening)
    if len(token_ids) < start + budget.tokens:
        return ()
    closed = np.flatnonzero(np.array(token_ids[start:]) == budget.closing_ids[0])
    if len(closed) == 0:  # a grammar may have put the closing off, as inside a character
        return budget.closing_ids
    written = tuple(token_ids[start + closed[0] :][: len(budget.closing_ids)])
    is_being_forced = closed[0] >= budget.tokens and written == budget.closing_ids[: len(written)]
    return budget.closing_ids[len(written) :] if is_being_forced else ()


def _repeating(token_ids: Sequence[int], size: int) -> list[int]:
    """Returns the tokens that would complete an n-gram that the sequence has already."""
    tokens = np.array(token_ids)
    ngrams = sliding_window_view(tokens, size)
    begins_alike = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1)
    repeating: list[int] = ngrams[begins_alike, -1].tolist()
    return repeating
