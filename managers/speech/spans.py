"""Finds the stretches of a recording that may be speech, from each frame's probability."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from continuo.managers.plugins import SPEECH_RATE
from continuo.managers.speech.utterances import FRAME_SAMPLES, FRAMES_TO_BEGIN, SILENCE_BELOW, SPEECH_ABOVE

_SURE_ABOVE = 0.9
_SURE_FRAMES = 6  # in a row. The onset of a hum or a chime can score as speech, but for fewer
_LONGEST_PAUSE_FRAMES = 32  # a second
_MARGIN = 3 * SPEECH_RATE // 10  # the detector misses a word's faint first and last sounds
_LONG_GAP = 5 * SPEECH_RATE
_CLIP = 3 * SPEECH_RATE

Evidence = Literal["sure", "doubtful", "none"]


class Span(NamedTuple):
    """A stretch of a recording."""

    start: int  # in samples
    end: int
    evidence: Evidence  # of speech, from the detector
    margin: int = 0  # before its end, in which the detector heard no voice

    def shifted(self, offset: int) -> "Span":
        return self._replace(start=self.start + offset, end=self.end + offset)


def find_spans(probabilities: Sequence[float], num_samples: int) -> list[Span]:
    """Returns the voiced stretches in order, with the long gaps between them, since the detector can miss a song."""
    spans: list[Span] = []
    gap_start = 0
    for first, last in _voiced_runs(probabilities):
        run = probabilities[first : last + 1]
        num_speech_frames = sum(1 for probability in run if probability >= SPEECH_ABOVE)
        if num_speech_frames < FRAMES_TO_BEGIN:
            continue
        start = max(first * FRAME_SAMPLES - _MARGIN, 0)
        voice_end = min((last + 1) * FRAME_SAMPLES, num_samples)
        end = min(voice_end + _MARGIN, num_samples)
        if start - gap_start >= _LONG_GAP:
            spans.append(Span(gap_start, start, "none"))
        spans.append(Span(start, end, "sure" if _is_sure(run) else "doubtful", end - voice_end))
        gap_start = end
    if not spans or num_samples - gap_start >= _LONG_GAP:
        spans.append(Span(gap_start, num_samples, "none"))
    return spans


def _voiced_runs(probabilities: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Yields the first and the last frame of each run of voiced frames. A short pause ends no run."""
    voiced = [frame for frame, probability in enumerate(probabilities) if probability >= SILENCE_BELOW]
    first = 0
    for index, frame in enumerate(voiced):
        if index + 1 == len(voiced) or voiced[index + 1] - frame > _LONGEST_PAUSE_FRAMES:
            yield voiced[first], frame
            first = index + 1


def _is_sure(probabilities: Sequence[float]) -> bool:
    streaks = itertools.groupby(probabilities, key=lambda probability: probability >= _SURE_ABOVE)
    return any(is_high and len(list(frames)) >= _SURE_FRAMES for is_high, frames in streaks)


def likeliest_clip(span: Span, probabilities: Sequence[float]) -> Span:
    """Returns the few seconds of a span that are most like speech.

    Whisper's no-speech figure holds only for a short clip. It is low for half a minute of mere noise.
    """
    if span.end - span.start <= _CLIP:
        return span
    first = span.start // FRAME_SAMPLES
    last = span.end // FRAME_SAMPLES
    length = _CLIP // FRAME_SAMPLES
    best = max(range(first, last - length + 1), key=lambda frame: sum(probabilities[frame : frame + length]))
    start = max(best * FRAME_SAMPLES, span.start)
    return span._replace(start=start, end=min(start + _CLIP, span.end))


def within_spans(start: int, end: int, spans: Sequence[Span]) -> tuple[int, int]:
    """Narrows a stretch to the spans that it lies on. Whisper's times often run on through a silence."""
    overlaps = []
    for span in spans:
        first = max(start, span.start)
        last = min(end, span.end)
        if last - first >= min(SPEECH_RATE, (span.end - span.start) // 2):  # less may be only an inexact time
            overlaps.append((first, last))
    if not overlaps:
        return min(start, spans[-1].end), min(end, spans[-1].end)
    return overlaps[0][0], overlaps[-1][1]
