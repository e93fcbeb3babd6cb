"""A plugin for a built-in category, which gets that category's routes and services."""

from collections.abc import Iterator

import numpy as np

from continuo.plugins import Audio, Plugin, SpeechRequest


class Beeper(Plugin[SpeechRequest, Audio]):
    category = "tts"

    def __init__(self, pitch: float = 440.0) -> None:
        self.tone = (8000 * np.sin(2 * np.pi * pitch * np.arange(2400) / 24_000)).astype("<i2").tobytes()

    def run(self, request: SpeechRequest) -> Iterator[Audio]:
        for _ in request.text.split():
            yield Audio(self.tone, sample_rate=24_000)
