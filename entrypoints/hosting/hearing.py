"""TEMPORARY."""

from continuo.entrypoints.hosting.live_transcription import detect_utterances as listen
from continuo.entrypoints.hosting.live_transcription import transcribe_utterances

__all__ = ["listen", "transcribe_utterances"]
