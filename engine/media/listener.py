"""Listens to a stream of PCM for speech."""

import numpy as np

from continuo.engine.media.audio import Resampler
from continuo.engine.media.detector import VoiceDetector
from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES, Began, Utterance, UtteranceFinder


class Listener:
    """Finds the utterances in one stream."""

    def __init__(self, sample_rate: int, silence_s: float) -> None:
        self._sample_rate = sample_rate
        self._detector = VoiceDetector()
        self._resampler = Resampler(SPEECH_RATE)
        self._finder = UtteranceFinder(silence_s)
        self._unheard = bytearray()

    def hear(self, pcm: bytes) -> list[Began | Utterance]:
        """Adds audio, and returns the beginnings of speech and the whole utterances that it completes."""
        self._unheard += self._resampler.feed(pcm, self._sample_rate)
        events = []
        while len(self._unheard) >= 2 * FRAME_SAMPLES:
            frame = bytes(self._unheard[: 2 * FRAME_SAMPLES])
            del self._unheard[: 2 * FRAME_SAMPLES]
            probability = self._detector.probability(np.frombuffer(frame, np.int16) / 32768)
            event = self._finder.feed(frame, probability)
            if event is not None:
                events.append(event)
        return events

    def finish(self) -> Utterance | None:
        return self._finder.finish()
