"""Text to speech, with Piper's voices. The piper-tts library is under the GPL, and only this process imports it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from continuo.configs.errors import unknown_name
from continuo.configs.files import read_json
from continuo.engine.media.onnx import open_session
from continuo.engine.worker.platforms.resources import usable_cores
from continuo.managers.plugins import Audio, Plugin, SpeechRequest
from continuo.managers.speech.sentences import SentenceCutter

# isort: split
from piper import PiperConfig, PiperVoice, SynthesisConfig  # only now, since it imports ONNX Runtime

_MOST_PHONEMES = 400  # some 25 seconds
_Variation = Annotated[float, msgspec.Meta(ge=0, le=2)]  # times the noise that the voice draws
_NOT_SPOKEN = re.compile(r"[\x00-\x08\x0e-\x1f\[\]]")  # Piper reads what is in double brackets as phonemes


class Piper(Plugin[SpeechRequest, Audio]):
    category = "tts"

    def __init__(
        self, voice: str, revision: str = "main", variation: _Variation = 1.0, threads: int | None = None
    ) -> None:
        """`voice` is an .onnx file with its .onnx.json beside it. The server has fetched it at `revision`."""
        path = Path(voice)
        config = PiperConfig.from_dict(read_json(path.with_suffix(".onnx.json")))
        config.noise_scale *= variation
        config.noise_w_scale *= variation
        self._voice = PiperVoice(config=config, session=open_session(path, threads or usable_cores()))
        self._speakers: dict[str, int | None] = {path.stem: None, **(config.speaker_id_map or {})}

    def run(self, request: SpeechRequest) -> Iterator[Audio]:
        if request.voice is not None and request.voice not in self._speakers:
            own = next(iter(self._speakers))
            raise ValueError(f"{unknown_name('voice', request.voice[:100], self._speakers)} (this model's is {own})")
        options = SynthesisConfig(
            self._speakers.get(request.voice or ""), self._voice.config.length_scale / request.speed
        )
        for sentence in SentenceCutter().feed(_NOT_SPOKEN.sub(" ", request.text), is_last=True):
            for phonemes in self._voice.phonemize(sentence):
                for part in _in_parts(phonemes, round(_MOST_PHONEMES * min(request.speed, 1))):
                    samples = self._voice.phoneme_ids_to_audio(self._voice.phonemes_to_ids(part), options)
                    loudest = max(float(np.abs(samples).max()), 1e-8)
                    yield Audio((samples / loudest * 32767).astype("<i2").tobytes(), self._voice.config.sample_rate)


def _in_parts(phonemes: list[str], most: int) -> Iterator[list[str]]:
    """Between words. Memory grows faster than the speech, and a short text of numbers can be a long one to say."""
    while phonemes:
        is_long = len(phonemes) > most
        end = next((at for at in range(most, 0, -1) if phonemes[at] == " "), most) if is_long else most
        yield phonemes[:end]
        phonemes = phonemes[end:]
