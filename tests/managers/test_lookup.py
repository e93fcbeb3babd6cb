from hypothesis import given
from hypothesis import strategies as st

from continuo.managers.messages import Choice, Request, Sampling
from continuo.managers.scheduler.sequence import Sequence
from continuo.managers.speculation.lookup import PromptLookup


def by_definition(tokens, lengths, count):
    for length in reversed(lengths):
        for end in reversed(range(length, len(tokens))):
            if tokens[end - length : end] == tokens[-length:]:
                return (tokens[end:] * count)[:count]
    return []


# These ids' bytes also match across the boundaries between tokens.
@given(
    st.lists(st.sampled_from([0, 1, 256, 257, 65536]), min_size=1, max_size=40), st.integers(1, 3), st.integers(1, 6)
)
def test_a_draft_follows_the_latest_of_the_longest_matches(tokens, shortest, count):
    request = Request(prompt_token_ids=tokens, choices=[], sampling=Sampling(seed=0, max_tokens=9))
    sequence = Sequence(request, Choice(0), 0)
    lengths = range(shortest, 5)
    expected = by_definition(tokens, lengths, count)
    assert PromptLookup(lengths).propose([(sequence, count)]) == [expected]
    assert PromptLookup(lengths).can_propose(sequence) == bool(expected)
