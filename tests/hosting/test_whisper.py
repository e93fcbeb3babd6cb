"""whisper-tiny in this process, on a Piper voice and on sounds that are not speech."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from continuo.engine.media.audio import Resampler
from continuo.engine.plugins.model_sources import locate_voice, locate_whisper
from continuo.engine.plugins.piper import Piper
from continuo.engine.plugins.whisper import Whisper
from continuo.managers.plugins import SPEECH_RATE, SpeechRequest, TranscriptionRequest
from continuo.managers.speech.spans import Span, find_spans, within_spans
from support.sounds import clicks, hiss, hum, melody, pcm_of, silence, tone
from support.spoken_texts import OTHER, SENTENCE, STORY

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder():
    return locate_whisper("openai/whisper-tiny").path


def load(folder):
    return Whisper(str(folder), threads=torch.get_num_threads())


@pytest.fixture(scope="module")
def whisper(folder):
    return load(folder)


@pytest.fixture(scope="module")
def voice_file():
    return locate_voice("en_US-ljspeech-medium").path


@pytest.fixture(scope="module")
def say(voice_file):
    piper = Piper(str(voice_file), variation=0)

    def say(text):
        resampler = Resampler(SPEECH_RATE)
        parts = [resampler.feed(audio.pcm, audio.sample_rate) for audio in piper.run(SpeechRequest(text))]
        return np.frombuffer(b"".join(parts) + resampler.flush(), np.int16) / 32768

    return say


@pytest.fixture(scope="module")
def sentence(say):
    return say(SENTENCE)


def segments(whisper, *sounds, **options):
    return [segment for segment in whisper.run(TranscriptionRequest(pcm_of(*sounds), **options)) if segment.text]


def words(said):
    return re.findall(r"[a-z]+", (said if isinstance(said, str) else "".join(part.text for part in said)).lower())


@pytest.mark.parametrize("level", [0.9, pytest.param(0.01, marks=slow)])
@pytest.mark.parametrize("sound", [clicks, hiss, hum, pytest.param(tone, marks=slow), pytest.param(melody, marks=slow)])
def test_a_sound_that_is_not_speech_has_no_words_and_no_language(whisper, sound, level):
    replies = whisper.run(TranscriptionRequest(pcm_of(level * sound(3)), prompt="Thank you."))
    assert [(segment.text, segment.language) for segment in replies] == [("", "")]


@pytest.mark.parametrize("sound", [pytest.param(hiss, marks=slow), pytest.param(hum, marks=slow), melody])
def test_a_whole_window_of_such_sound_has_none_either(whisper, sound):
    """Whisper's no-speech figure is low for these."""
    assert segments(whisper, sound(30)) == []


def test_speech_among_other_sounds_has_only_its_own_words_and_times(whisper, say, sentence):
    first, second = segments(whisper, hiss(3), sentence, clicks(2), tone(2), say(OTHER), hiss(2))
    assert words(first.text) == words(SENTENCE)
    assert words(second.text) == words(OTHER)
    assert first.language == "english"
    length = len(sentence) / SPEECH_RATE
    assert (first.start, first.end, second.start) == pytest.approx((3, 3 + length, 7 + length), abs=0.8)


@slow
def test_a_window_of_noise_does_not_choose_the_language(whisper, sentence):
    (segment,) = segments(whisper, hum(10), melody(10), hiss(12), sentence)
    assert words(segment.text) == words(SENTENCE)
    assert segment.language == "english"


@slow
@pytest.mark.parametrize(("noise", "ratio"), [(hum, 1), (tone, 1), (hiss, 0.25)])
@pytest.mark.parametrize("level", [0.5, 0.01])
def test_speech_in_noise_is_heard_whole(whisper, sentence, noise, ratio, level):
    speech = np.concatenate([silence(3), sentence, silence(3)])
    background = noise(len(speech) / SPEECH_RATE)
    mixed = speech + background * ratio * sentence.std() / background.std()
    assert words(segments(whisper, level * mixed)) == words(SENTENCE)


@pytest.mark.parametrize(
    ("noise", "ratio"),
    [
        (lambda seconds: hum(seconds, 60), 25),
        pytest.param(lambda seconds: silence(seconds) + 1, 70, marks=slow),
    ],
    ids=["mains hum", "offset"],
)
def test_speech_beneath_a_louder_steady_sound_is_heard(whisper, sentence, noise, ratio):
    speech = np.concatenate([silence(1), sentence, silence(1)])
    background = noise(len(speech) / SPEECH_RATE)
    mixed = speech + background * ratio * sentence.std() / np.sqrt(np.square(background).mean())
    assert words(segments(whisper, 0.5 * mixed / np.abs(mixed).max())) == words(SENTENCE)


@slow
def test_single_words_far_apart_are_all_heard(whisper, say):
    sounds = [sound for text in ("Yes.", "Hello.", "Thank you.") for sound in (say(text), 0.02 * hiss(3))]
    assert words(segments(whisper, *sounds)) == words("Yes hello thank you")


@slow
def test_clear_words_that_the_detector_misses_are_heard(whisper, sentence, monkeypatch):
    monkeypatch.setattr("continuo.engine.media.detector.VoiceDetector.probability", lambda *_: 0.0)
    assert words(segments(whisper, sentence)) == words(SENTENCE)


@slow
def test_speech_up_to_a_windows_very_end_is_heard_once(whisper, say):
    """Whisper stops before a phrase that ends so late, since it takes it to be cut off."""
    story = say(STORY)
    assert words(segments(whisper, story[21 * SPEECH_RATE :], language="en"))[-7:] == words(STORY)[-7:]
    first_part = " ".join(words(segments(whisper, story[: 29 * SPEECH_RATE], language="en")))
    assert re.search(r"silver fish and the \w+ followed them all the way$", first_part)


@slow
def test_a_full_context_loses_no_speech(whisper, say, monkeypatch):
    monkeypatch.setattr(whisper._model._model.config, "max_target_positions", 20)
    third = "Nobody in the village had seen them since Tuesday."
    sounds = [sound for text in (SENTENCE, OTHER, third) for sound in (say(text), silence(0.7))]
    assert words(segments(whisper, *sounds)) == words(SENTENCE + OTHER + third)


@slow
def test_a_sentence_is_what_transformers_hears(whisper, folder, sentence):
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    samples = TranscriptionRequest(pcm_of(sentence)).samples()
    features = processor(samples, sampling_rate=SPEECH_RATE, return_tensors="pt").input_features
    prompt = "all in lower case"
    ids = model.generate(features, return_timestamps=True, prompt_ids=processor.get_prompt_ids(prompt, "pt"))
    (segment,) = segments(whisper, sentence, prompt=prompt)
    assert segment.text == processor.decode(ids[0], skip_special_tokens=True)


@slow
def test_hints_and_sampling_change_the_transcript(whisper, say, sentence):
    def text(sound=sentence, **options):
        return "".join(segment.text for segment in segments(whisper, sound, **options))

    assert "Katharyn" in text(say("My name is Catherine."), keywords=("Katharyn",))
    assert segments(whisper, sentence, languages=("de", "fr"))[0].language in ("german", "french")
    noisy = sentence + 0.1 * hiss(len(sentence) / SPEECH_RATE)
    greedy = text(noisy)
    drawn = [text(noisy, temperature=1, params={"seed": seed}) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    for narrow in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}):
        assert text(noisy, temperature=1, params=narrow) == greedy
    assert text(params={"repetition_penalty": 0.01}) != text()


@pytest.mark.parametrize(
    ("language", "codes"), [("jv", ["jw"]), ("nb-NO", ["no"]), ("en_US", ["en"]), ("French", ["fr"])]
)
def test_a_language_may_have_any_usual_name(whisper, language, codes):
    assert whisper._model.vocabulary.candidates(language, ()) == codes
    assert segments(whisper, silence(1), language=language) == []


def test_a_prompt_stays_text_and_its_last_224_tokens_count(whisper):
    vocabulary = whisper._model.vocabulary
    text = "a <|endoftext|> b <|0.00|> c"
    ids = vocabulary.prompt_ids(text, ())[1:]
    assert max(ids) < vocabulary.end
    assert "".join(vocabulary.text_of([token]) for token in ids) == f" {text}"
    assert vocabulary.text_of(vocabulary.prompt_ids("a " * 300 + "b", ["c"])[1:]) == " a" * 222 + " b c"
    with pytest.raises(ValueError, match="keywords has 599 tokens"):
        vocabulary.prompt_ids(None, ["a"] * 300)


def test_a_checkpoint_needs_no_generation_config_and_may_then_be_saved_over(folder, sentence, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "whisper", ignore=shutil.ignore_patterns("generation_config.json"))
    whisper = load(copy)
    with (copy / "model.safetensors").open("r+b") as file:
        file.write(bytes((copy / "model.safetensors").stat().st_size))
    (segment,) = segments(whisper, sentence, language="auto")
    assert words(segment.text) == words(SENTENCE)
    assert segment.language == "english"
    shutil.rmtree(copy)


def test_a_missing_tensor_is_refused(folder, tmp_path):
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text()) | {"d_model": 12}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**config))
    model.config.to_json_file(tmp_path / "config.json")
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    del tensors["model.encoder.conv1.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 of its tensors, such as model\.encoder\.conv1\.weight"):
        load(tmp_path)


def test_a_voice_may_be_saved_over(voice_file, tmp_path):
    shutil.copy(f"{voice_file}.json", tmp_path)
    copy = Path(shutil.copy(voice_file, tmp_path))
    piper = Piper(str(copy), variation=0)
    before = list(piper.run(SpeechRequest("Hi.")))
    with copy.open("r+b") as file:
        file.write(bytes(copy.stat().st_size))
    assert list(piper.run(SpeechRequest("Hi."))) == before
    assert list(piper.run(SpeechRequest("..."))) == []
    copy.unlink()


def test_spans_join_over_pauses_and_leave_out_blips():
    probabilities = [0.0] * 20 + [0.95] * 10 + [0.0] * 20 + [0.6] + [0.0] * 200 + [0.6] * 3 + [0.0] * 50 + [0.9]
    spans = find_spans(probabilities, 512 * len(probabilities))
    assert [(span.start, span.end, span.evidence) for span in spans] == [
        (20 * 512 - 4800, 51 * 512 + 4800, "sure"),
        (51 * 512 + 4800, 251 * 512 - 4800, "none"),
        (251 * 512 - 4800, 254 * 512 + 4800, "doubtful"),
    ]
    assert within_spans(0, 208_000, [Span(0, 32_000, "sure"), Span(200_000, 300_000, "sure")]) == (0, 32_000)
