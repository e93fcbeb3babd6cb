import pytest
from hypothesis import given
from hypothesis import strategies as st

from continuo.managers.speech.sentences import SentenceCutter
from continuo.managers.speech.utterances import FRAME_S, Began, Utterance, UtteranceFinder


@pytest.mark.parametrize(
    "sentences",
    [
        ["Hello there!", "How are you?", "Fine."],
        ["Dr. Lee paid 3.50 for it, e.g. in coins.", 'She said "stop."', "So did I.", "Then we left"],
        ["1. Boil water.", "2. Add tea."],
    ],
)
def test_sentences_end_where_a_reader_would_stop(sentences):
    assert SentenceCutter().feed(" ".join(sentences), is_last=True) == sentences


def test_a_sentence_is_ready_before_the_next_is_written():
    cutter = SentenceCutter()
    assert [cutter.feed(text) for text in ("It is 3.", "5 now.", " And", " so")] == [[], [], ["It is 3.5 now."], []]


@given(st.lists(st.text(alphabet='ab1 .,!\n"', max_size=200), max_size=12))
def test_the_cuts_do_not_depend_on_the_pieces_and_lose_no_word(pieces):
    cutter = SentenceCutter()
    text = "".join(pieces)
    sentences = [sentence for piece in pieces for sentence in cutter.feed(piece)] + cutter.feed("", is_last=True)
    assert sentences == SentenceCutter().feed(text, is_last=True)
    assert list(filter(str.isalnum, "".join(sentences))) == list(filter(str.isalnum, text))


def heard(*stretches):
    """Returns the events for stretches of (probability, number of frames). A frame's bytes are its number."""
    finder = UtteranceFinder(10 * FRAME_S)
    probabilities = [probability for probability, count in stretches for _ in range(count)]
    events = [finder.feed(number.to_bytes(2), probability) for number, probability in enumerate(probabilities)]
    return [event for event in [*events, finder.finish()] if event]


def test_a_click_is_not_speech_and_a_short_pause_does_not_end_it():
    began, utterance = heard((0, 20), (1, 2), (0, 20), (1, 10), (0, 9), (1, 10), (0, 30))
    assert began == Began(42 * FRAME_S)
    assert utterance == Utterance(b"".join(number.to_bytes(2) for number in range(33, 81)), 33 * FRAME_S)


def test_endless_speech_is_cut_with_no_frame_lost():
    _, *parts = heard((1, 2000))
    assert [part.is_cut for part in parts] == [True, True, False]
    assert b"".join(part.pcm for part in parts) == b"".join(number.to_bytes(2) for number in range(2000))


def test_a_long_utterance_is_cut_at_its_likeliest_pause():
    _, first, second = heard((1, 799), (0.6, 1), (1, 300))
    assert len(first.pcm) == 2 * 800
    assert second.start == 800 * FRAME_S
    assert len(second.pcm) == 2 * 300
