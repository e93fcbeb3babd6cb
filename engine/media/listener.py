"""Listens to a stream of PCM for speech, with Silero's voice activity detector."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from continuo.engine.media.audio import Resampler
from continuo.engine.media.onnx import open_session
from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES, Began, Utterance, UtteranceFinder

_CONTEXT_SAMPLES = 64  # of the frame before, which the model sees again


@functools.cache
def _detector() -> Any:
    # By its path, since importing the package would bring torch into the front.
    return open_session(
        Path(str(metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx"))), 1
    )


class Listener:
    def __init__(self, sample_rate: int, silence_s: float) -> None:
        self._session, self._sample_rate = _detector(), sample_rate
        self._resampler, self._finder = Resampler(SPEECH_RATE), UtteranceFinder(silence_s)
        self._unheard = bytearray()
        self._state = np.zeros((2, 1, 128), np.float32)
        self._window = np.zeros((1, _CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)

    def hear(self, pcm: bytes) -> list[Began | Utterance]:
        self._unheard += self._resampler.feed(pcm, self._sample_rate)
        events = []
        while len(self._unheard) >= 2 * FRAME_SAMPLES:
            frame = bytes(self._unheard[: 2 * FRAME_SAMPLES])
            del self._unheard[: 2 * FRAME_SAMPLES]
            events.append(self._finder.feed(frame, self._probability(frame)))
        return [event for event in events if event is not None]

    def finish(self) -> Utterance | None:
        return self._finder.finish()

    def _probability(self, frame: bytes) -> float:
        self._window[0, :_CONTEXT_SAMPLES] = self._window[0, -_CONTEXT_SAMPLES:]
        self._window[0, _CONTEXT_SAMPLES:] = np.frombuffer(frame, np.int16) / 32768
        inputs = {"input": self._window, "state": self._state, "sr": np.array(SPEECH_RATE)}
        probability, self._state = self._session.run(None, inputs)
        return float(probability.item())
