"""Frames and truncation, with the tokenizers library as the oracle."""

import itertools

import pytest
from tokenizers import Tokenizer, processors

from continuo.managers.pooling_tokens import Frame, beginning_of, cut, encode_enough, pair_lengths
from support.checkpoints import BOS, CORPUS, EOS, byte_level_tokenizer, sentencepiece_tokenizer

SPECIALS = [("<s>", BOS), ("</s>", EOS)]


def encoder(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    "processor",
    [
        processors.BertProcessing(*reversed(SPECIALS)),
        processors.RobertaProcessing(*reversed(SPECIALS)),
        processors.TemplateProcessing("$A:1 </s>:2", "<s>:1 $B:0 </s>:2 $A:1", SPECIALS),
        processors.Sequence(
            [processors.ByteLevel(), processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", SPECIALS)]
        ),
        processors.ByteLevel(),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_a_frame_gives_the_tokenizers_ids_and_types(processor):
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.post_processor = processor
    for texts, adds in itertools.product(
        [["the fox"], [""], ["the fox", "a dog"], ["", "a"], ["a", ""]], [True, False]
    ):
        expected = tokenizer.encode(*texts, add_special_tokens=adds)
        ids, segments = Frame(tokenizer, len(texts), adds).around(list(map(encoder(tokenizer), texts)))
        types = [0] * len(ids)
        for start, token_type in segments:
            types[start:] = [token_type] * (len(ids) - start)
        assert ids == expected.ids
        assert types == expected.type_ids


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize(("room", "side"), [(21, "right"), (21, "left"), (20, "right")])
def test_a_pair_is_cut_as_the_library_cuts_it(make, room, side, monkeypatch):
    # The oracle's cost is the product of the two lengths, so the texts are short and the pieces shorter.
    monkeypatch.setattr("continuo.managers.pooling_tokens._COUNTED_CHARS", 300)
    encode = encoder(make())
    long = " ".join(CORPUS[:2] * 5)
    # Among the long ones are lengths a token apart, and fewer characters for more tokens.
    texts = ["", "the fox", CORPUS[0], CORPUS[1], long, long + " the", CORPUS[2] * 28]
    wholes = {text: encode(text) for text in texts}
    parts = {text: encode_enough(encode, text, room, side) for text in texts}
    oracle = Tokenizer.from_str(make().to_str())
    oracle.enable_truncation(room, direction=side)
    for pair in itertools.product(texts, repeat=2):
        if sum(len(wholes[text]) for text in pair) > room:
            lengths = pair_lengths(encode, pair, [len(parts[text]) for text in pair], room)
            ids = [
                token for text, length in zip(pair, lengths, strict=True) for token in cut(parts[text], length, side)
            ]
            assert ids == oracle.encode(*pair, add_special_tokens=False).ids


def test_a_huge_text_is_read_only_as_far_as_it_matters():
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return encoder(byte_level_tokenizer())(text)

    texts = ["the fox " * 2_000_000, "the dog " * 500]
    counts = [len(encode_enough(encode, text, 21, "right")) for text in texts]
    assert pair_lengths(encode, texts, counts, 21) == (11, 10)
    assert sum(sizes) < 50_000


def test_a_text_is_cut_after_a_number_of_tokens():
    tokenizer = byte_level_tokenizer()
    encode = encoder(tokenizer)
    for count in (1, 7, 10_000):
        assert encode(beginning_of(tokenizer, CORPUS[0] * 50, count)) == encode(CORPUS[0] * 50)[:count]
    assert beginning_of(tokenizer, "a🦊", 3) == "a"  # no part of a character is kept
