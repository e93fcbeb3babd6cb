"""A fake model, whose tokens depend on the request, the tokens so far and the weights."""

import functools
from collections import namedtuple

from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Choice, Finish, TokenBatch
from continuo.managers.vocabulary import Vocabulary, build_tokenizer

EOS = 0
IMAGE_TOKEN = 99
STOP_STRINGS = ("ba", "é ", "cab", "bb")
# Stop strings span these tokens, and so does one character, so some text is always being held back.
_TOKENS = (b"</s>", b"a", b"b", b"ab", b" c", b"ca", b"\xc3", b"\xa9", b"b", b"d", b" ")

VOCABULARY = Vocabulary(build_tokenizer(None))
VOCABULARY.update(enumerate(_TOKENS))
VOCABULARY.special_ids = frozenset({EOS})

_Sampling = namedtuple("_Sampling", ["seed", "max_tokens", "stop_token_ids"])  # unlike the real one, it has a hash
_LENGTH = Finish("length")
_STOP = Finish("stop", EOS)


def add_token(sampling, index, output, weights):
    """Appends a sequence's next token to its output. Returns its `Finish` if that token is the last."""
    # Unlike that of a string, the hash of some integers is the same in every process.
    token = hash((sampling.seed, index, weights, *output)) % len(_TOKENS)
    output.append(token)
    if token in sampling.stop_token_ids:
        return _STOP
    return _LENGTH if len(output) >= sampling.max_tokens else None


def pool(sampling, weights):
    """Returns the `Finish` that carries a request's embedding."""
    return Finish("stop", vector=b"%d/%d" % (sampling.seed, weights))


def undisturbed_run(request, index, weights, is_pooling, aborted_after=None):
    """Returns the tokens, text and `Finish` of a sequence that one worker runs, with nothing going wrong.

    With `aborted_after`, it is aborted once it has that many tokens, unless it has ended by then.
    """
    sampling = request.sampling
    essentials = _Sampling(sampling.seed, sampling.max_tokens, sampling.stop_token_ids)
    return _undisturbed_run(essentials, request.text, index, weights, is_pooling, aborted_after)


@functools.lru_cache(1 << 16)
def _undisturbed_run(sampling, text_options, index, weights, is_pooling, aborted_after):
    tokens = []
    finish = pool(sampling, weights) if is_pooling and aborted_after is None else None
    while finish is None:
        finish = Finish("abort") if len(tokens) == aborted_after else add_token(sampling, index, tokens, weights)
    batch = TokenBatch(
        opened=[(Choice(0), text_options)], sequence_ids=[0] * len(tokens), token_ids=tokens, finishes={0: finish}
    )
    return summarize(DetokenizerManager(VOCABULARY).process(batch).pieces)


def summarize(pieces):
    """Returns the tokens, text and `Finish` in all of a sequence's pieces."""
    tokens = [piece.token_id for piece in pieces if piece.token_id is not None]
    return tokens, "".join([piece.text for piece in pieces]), pieces[-1].finish
