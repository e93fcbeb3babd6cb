import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Choice, Finish, TextOptions, TextPiece, TokenBatch
from continuo.managers.vocabulary import Vocabulary
from support.checkpoints import BOS, EOS, TOOL, VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

BYTES = byte_level_tokenizer()
LENGTH = Finish("length")


def encode(text, tokenizer=BYTES):
    return tokenizer.encode(text, add_special_tokens=False).ids


def byte_token(byte):
    vocabulary = Vocabulary(BYTES)
    return next(i for i in range(VOCAB_SIZE) if vocabulary[i] == bytes([byte]))


def run(token_ids, tokenizer=BYTES, finish=LENGTH, choice=None, **options):
    """Feeds a token a step, as a scheduler that runs ahead would. Returns the pieces."""
    manager = DetokenizerManager(Vocabulary(tokenizer))
    batches = [TokenBatch(opened=[(choice or Choice(0), TextOptions(**options))])]
    batches += [TokenBatch(sequence_ids=[0], token_ids=[token_id]) for token_id in token_ids]
    batches[-1].finishes = {0: finish}
    replies = [manager.process(batch) for batch in batches]
    assert replies[-1].open_sequences == 0
    pieces = [piece for reply in replies for piece in reply.pieces]
    assert [piece.finish is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    return pieces


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), max_size=40), st.booleans())
def test_byte_level_pieces_join_to_one_decode(token_ids, skip):
    assert text_of(run(token_ids, skip_special_tokens=skip)) == BYTES.decode(token_ids, skip_special_tokens=skip)


@given(st.text(max_size=30) | st.text("the quickfox é日😀\n", max_size=30), st.integers(0, 30))
def test_sentencepiece_pieces_continue_the_prompt(text, split):
    tokenizer = sentencepiece_tokenizer()
    prompt = encode("a" + text[:split], tokenizer)
    output = encode(text[split:], tokenizer)
    assert tokenizer.decode(prompt) + text_of(run(output, tokenizer)) == tokenizer.decode(prompt + output)


def test_other_decoders_are_followed():
    tokenizer = Tokenizer(models.WordPiece({"play": 0, "##ing": 1, "now": 2, "[UNK]": 3}, unk_token="[UNK]"))
    tokenizer.decoder = decoders.WordPiece()
    assert text_of(run([0, 1, 2], tokenizer)) == " playing now"


def test_a_split_character_is_held_until_it_is_whole():
    emoji = [byte_token(byte) for byte in "😀".encode()]
    assert [piece.text for piece in run(emoji)] == ["", "", "", "😀"]
    assert text_of(run(emoji[:2])) == "\ufffd"


def test_stray_bytes_and_a_real_replacement_character_do_not_stall():
    assert [piece.text for piece in run([byte_token(0x80)] * 3)] == ["\ufffd"] * 3
    assert [piece.text for piece in run([*encode("\ufffd"), *encode("a")])][-2:] == ["\ufffd", "a"]


@pytest.mark.parametrize("token", [byte_token(0xF0), encode("a")[0], TOOL])
def test_the_cost_of_a_token_is_flat(token):
    manager = DetokenizerManager(Vocabulary(BYTES))
    manager.process(TokenBatch([(Choice(0), TextOptions(stop=("aab", "<tool>x")))], {}, [0], encode("a")))
    batch = TokenBatch(sequence_ids=[0], token_ids=[token])
    seconds = []
    for _ in range(60):
        began = time.process_time()
        for _ in range(500):
            manager.process(batch)
        seconds.append(time.process_time() - began)
    assert min(seconds[-10:]) < 3 * min(seconds[:10])


@pytest.mark.parametrize(
    ("text", "stops", "kept"),
    [
        ("the quick brown fox jumps", ["ick brown f"], "the qu"),
        ("the quick brown", ["qui"], "the "),
        ("one\n\n", ["\n"], "one"),
        ("the quick", ["ick", "qu"], "the "),
        ("aaab", ["aab"], "a"),
        ("x😀y", ["😀"], "x"),
        ("call<tool>now", ["<tool>"], "call"),
        ("call<tool>now", ["l<tool>n"], "cal"),
        ("call<tool>now", ["lno"], "cal"),
    ],
)
def test_text_is_cut_at_the_earliest_stop(text, stops, kept):
    pieces = run(encode(text), stop=tuple(stops))
    assert text_of(pieces) == kept
    assert pieces[-1].finish.reason == "stop"
    assert pieces[-1].finish.stop_reason in stops


@given(
    st.lists(st.sampled_from([*encode("the them then a\n\n"), *encode("é"), TOOL]), max_size=20),
    st.lists(st.text("the a\né", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_stops_match_a_search_of_the_whole_text(token_ids, stops, include):
    stops = [stop for stop in stops if stop not in "<tool>"] or ["zz"]
    pieces = run(token_ids, stop=tuple(stops), include_stop_str_in_output=include)
    expected = BYTES.decode(token_ids)
    count = len(token_ids)
    for length in range(1, len(token_ids) + 1):
        text = BYTES.decode(token_ids[:length])
        if found := [(text.find(stop), len(stop)) for stop in stops if stop in text]:
            start, size = min(found)
            expected = text[: start + size] if include else text[:start]
            count = length
            break
    assert text_of(pieces) == expected
    assert [piece.token_id for piece in pieces if piece.token_id is not None] == token_ids[:count]


def test_a_long_held_text_is_not_searched_again_for_each_stop():
    tries = []

    class Stop(str):
        def startswith(self, text):
            tries.append(text)
            return super().startswith(text)

    stops = (*(Stop(f"a{i:02}" + "Q" * 40) for i in range(63)), Stop("a" * 1000 + "Z"))
    assert text_of(run(encode("a") * 2000, stop=stops)) == "a" * 2000
    assert len(tries) <= 2 * 64 * 2000


def test_only_a_possible_stop_is_held_back():
    pieces = run([byte_token(byte) for byte in b"xaab-a"], stop=("abc",))
    assert [piece.text for piece in pieces] == ["x", "", "a", "", "ab-", "a"]


def test_stops_wait_for_min_tokens():
    assert text_of(run([byte_token(byte) for byte in b"a.b.c"], stop=(".",), min_tokens=2)) == "a.b"


def test_special_tokens_can_be_shown_and_spaced():
    ids = [BOS, TOOL, *encode("hi"), TOOL]
    assert text_of(run(ids)) == "hi"
    assert text_of(run(ids, skip_special_tokens=False)) == "<s><tool>hi<tool>"
    assert text_of(run(ids, skip_special_tokens=False, spaces_between_special_tokens=True)) == "<s> <tool>hi<tool>"


def test_a_stop_tokens_text_is_left_out_unless_asked_for():
    ids = [*encode("hi"), EOS]
    finish = Finish("stop", EOS)
    assert text_of(run(ids, finish=finish, skip_special_tokens=False)) == "hi"
    assert text_of(run(ids, finish=finish, stop=("i</s>",))) == "h"
    assert text_of(run(ids, finish=finish, skip_special_tokens=False, include_stop_str_in_output=True)) == "hi</s>"


def test_an_abort_flushes_held_text_and_frees_the_state():
    manager = DetokenizerManager(Vocabulary(BYTES))
    assert (
        manager.process(TokenBatch([(Choice(4), TextOptions(stop=("ab",)))], {}, [4], encode("a"))).open_sequences == 1
    )
    reply = manager.process(TokenBatch(finishes={4: Finish("abort"), 5: Finish("abort")}))
    assert reply.pieces == [TextPiece(4, 0, "a", finish=Finish("abort"))]
    assert reply.open_sequences == 0


@given(st.integers(0, 12), st.integers(0, 12))
def test_a_resumed_sequence_repeats_and_skips_nothing(cut, delivered_steps):
    ids = encode("naïve 😀 the foxy fox jumps")
    options = {"stop": ("fox j",)}
    whole = run(ids, **options)
    cut = min(cut, len(whole) - 1)
    before = text_of(whole[: min(cut, delivered_steps)])
    rest = run(ids[cut:], choice=Choice(0, 0, tuple(ids[:cut]), len(before), epoch=1), **options)
    assert before + text_of(rest) == text_of(whole)
    assert {piece.epoch for piece in rest} == {1}
