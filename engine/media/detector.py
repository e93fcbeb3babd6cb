"""Silero's voice activity detector."""

import functools
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuo.engine.media.onnx import open_session
from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES

_CONTEXT_SAMPLES = 64  # of the frame before, which the model sees again


@functools.cache
def _session() -> Any:
    # By its path, since importing the package would bring torch into the front.
    path = metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    return open_session(Path(str(path)), 1)


class VoiceDetector:
    """For one stream."""

    def __init__(self) -> None:
        self._session, self._state = _session(), np.zeros((2, 1, 128), np.float32)
        self._window = np.zeros((1, _CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)

    def probability(self, frame: NDArray[Any]) -> float:
        """That the next frame, of samples from -1 to 1, is speech."""
        self._window[0, :_CONTEXT_SAMPLES] = self._window[0, -_CONTEXT_SAMPLES:]
        self._window[0, _CONTEXT_SAMPLES:] = frame
        inputs = {"input": self._window, "state": self._state, "sr": np.array(SPEECH_RATE)}
        probability, self._state = self._session.run(None, inputs)
        return float(probability.item())
