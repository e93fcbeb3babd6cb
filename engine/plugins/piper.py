"""Text to speech, with Piper's voices. The piper-tts library is under the GPL, and only this process imports it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from continuo.configs.errors import BadInputError, unknown_name
from continuo.configs.files import read_json
from continuo.engine.media.onnx import open_session
from continuo.engine.worker.platforms.resources import usable_cores
from continuo.managers.plugins import Audio, Plugin, SpeechRequest
from continuo.managers.speech.sentences import SentenceCutter

# isort: split
from piper import PiperConfig, PiperVoice, SynthesisConfig  # only now, since it imports ONNX Runtime

_MAX_PHONEMES = 400  # some 25 seconds
_Variation = Annotated[float, msgspec.Meta(ge=0, le=2)]  # times the noise that the voice draws
_NOT_SPOKEN = re.compile(r"[\x00-\x08\x0e-\x1f\[\]]")  # Piper reads what is in double brackets as phonemes


class Piper(Plugin[SpeechRequest, Audio]):
    category = "tts"

    def __init__(
        self, voice: str, revision: str = "main", variation: _Variation = 1.0, threads: int | None = None
    ) -> None:
        """Loads `voice`, an .onnx file with its .onnx.json beside it, which the server has fetched at `revision`."""
        path = Path(voice)
        config = PiperConfig.from_dict(read_json(path.with_suffix(".onnx.json")))
        config.noise_scale *= variation
        config.noise_w_scale *= variation
        self._voice = PiperVoice(config=config, session=open_session(path, threads or usable_cores()))
        self._speakers: dict[str, int | None] = {path.stem: None, **(config.speaker_id_map or {})}

    def run(self, request: SpeechRequest) -> Iterator[Audio]:
        if request.voice is not None and request.voice not in self._speakers:
            cause = unknown_name("voice", request.voice[:100], self._speakers)
            default_voice = next(iter(self._speakers))
            raise BadInputError(f"{cause} (this model's is {default_voice})")
        speaker_id = self._speakers.get(request.voice or "")
        options = SynthesisConfig(speaker_id, self._voice.config.length_scale / request.speed)
        max_phonemes = round(_MAX_PHONEMES * min(request.speed, 1))
        for sentence in SentenceCutter().feed(_NOT_SPOKEN.sub(" ", request.text), is_last=True):
            for phonemes in self._voice.phonemize(sentence):
                for part in _split_between_words(phonemes, max_phonemes):
                    samples = self._voice.phoneme_ids_to_audio(self._voice.phonemes_to_ids(part), options)
                    loudest = max(float(np.abs(samples).max()), 1e-8)
                    yield Audio((samples / loudest * 32767).astype("<i2").tobytes(), self._voice.config.sample_rate)


def _split_between_words(phonemes: list[str], max_length: int) -> Iterator[list[str]]:
    """Yields parts of at most `max_length` phonemes, cut between words where that is possible.

    Memory grows faster than the speech, and a short text of numbers can be a long one to say.
    """
    while phonemes:
        end = max_length
        if len(phonemes) > max_length:
            end = next((index for index in range(max_length, 0, -1) if phonemes[index] == " "), max_length)
        yield phonemes[:end]
        phonemes = phonemes[end:]
