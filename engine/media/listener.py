"""Listens to a stream of PCM for speech."""

import numpy as np

from continuo.engine.media.audio import Resampler
from continuo.engine.media.detector import VoiceDetector
from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES, Began, Utterance, UtteranceFinder


class Listener:
    def __init__(self, sample_rate: int, silence_s: float) -> None:
        self._detector, self._sample_rate = VoiceDetector(), sample_rate
        self._resampler, self._finder = Resampler(SPEECH_RATE), UtteranceFinder(silence_s)
        self._unheard = bytearray()

    def hear(self, pcm: bytes) -> list[Began | Utterance]:
        self._unheard += self._resampler.feed(pcm, self._sample_rate)
        events = []
        while len(self._unheard) >= 2 * FRAME_SAMPLES:
            frame = bytes(self._unheard[: 2 * FRAME_SAMPLES])
            del self._unheard[: 2 * FRAME_SAMPLES]
            events.append(self._finder.feed(frame, self._detector.probability(np.frombuffer(frame, np.int16) / 32768)))
        return [event for event in events if event is not None]

    def finish(self) -> Utterance | None:
        return self._finder.finish()
