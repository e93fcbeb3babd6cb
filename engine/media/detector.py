"""Silero's voice activity detector."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuo.engine.media.onnx import open_session
from continuo.engine.media.steady_noise import without_steady_noise
from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES

_CONTEXT_SAMPLES = 64  # of the frame before, which the model sees again
_GAIN_FRAMES = 16  # on each side of a frame, whose peak sets its gain
_LEVELLED_PEAK = 0.5
SILENT_BELOW = 1e-3  # a peak


@functools.cache
def _session() -> Any:
    # By its path, since importing the package would bring torch into the front.
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return open_session(Path(str(path)), 1)


class VoiceDetector:
    """Detects speech in one stream, a frame at a time."""

    def __init__(self) -> None:
        self._session = _session()
        self._state = np.zeros((2, 1, 128), np.float32)
        self._window = np.zeros((1, _CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)

    def probability(self, frame: NDArray[Any]) -> float:
        """Returns the probability that the next frame, of samples from -1 to 1, is speech."""
        self._window[0, :_CONTEXT_SAMPLES] = self._window[0, -_CONTEXT_SAMPLES:]
        self._window[0, _CONTEXT_SAMPLES:] = frame
        inputs = {"input": self._window, "state": self._state, "sr": np.array(SPEECH_RATE)}
        probability, self._state = self._session.run(None, inputs)
        return float(probability.item())


def speech_probabilities(samples: NDArray[np.float32]) -> list[float]:
    """Returns each frame's probability: the higher of those with and without the recording's steady noise."""
    return list(map(max, _at_one_loudness(samples), _at_one_loudness(without_steady_noise(samples))))


def _at_one_loudness(samples: NDArray[np.float32]) -> list[float]:
    """Returns each frame's probability after levelling its loudness, since the detector would miss faint speech."""
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    peaks = np.pad(np.abs(frames).max(axis=1), _GAIN_FRAMES)
    nearby_peaks = np.lib.stride_tricks.sliding_window_view(peaks, 2 * _GAIN_FRAMES + 1).max(axis=1)
    gains = _LEVELLED_PEAK / np.maximum(nearby_peaks, SILENT_BELOW)
    detector = VoiceDetector()
    return [detector.probability(frame * gain) for frame, gain in zip(frames, gains, strict=True)]
