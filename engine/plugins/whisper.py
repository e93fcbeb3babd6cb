"""Speech to text, with transformers' Whisper."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from continuo.engine.media.detector import VoiceDetector
from continuo.engine.plugins.torch_setup import DType, set_up
from continuo.managers.plugins import SPEECH_RATE, Plugin, Segment, TranscriptionRequest
from continuo.managers.speech.utterances import FRAME_SAMPLES

_WINDOW, _SEARCHED, _PAUSE = 30 * SPEECH_RATE, 8 * SPEECH_RATE, SPEECH_RATE // 5
_SILENT_BELOW, _QUIET_BELOW, _VOICELESS_BELOW = 1e-3, 0.01, 0.3  # a peak, a root mean square and a probability
_GREEDY_BELOW = 1e-3
_MOST_PROMPT_TOKENS = 200


class Whisper(Plugin[TranscriptionRequest, Segment]):
    category = "asr"

    def __init__(
        self,
        model: str,
        revision: str = "main",
        device: str = "auto",
        dtype: DType = "auto",
        threads: int | None = None,
    ) -> None:
        transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        self._device, self._dtype = set_up(device, dtype, threads, torch.float16)
        library: Any = transformers
        try:
            if (
                kind := library.AutoConfig.from_pretrained(model, revision=revision, trust_remote_code=False).model_type
            ) != "whisper":
                raise ValueError(f"{model} is of the type {kind}, not whisper")
            self._processor = library.WhisperProcessor.from_pretrained(model, revision=revision)
            options = {"revision": revision, "dtype": self._dtype, "use_safetensors": True}
            self._model = library.WhisperForConditionalGeneration.from_pretrained(model, **options).to(self._device)
        except OSError as error:
            raise ValueError(f"{model} cannot be loaded: {error}") from None
        self._languages: dict[str, int] = getattr(self._model.generation_config, "lang_to_id", None) or {}

    def run(self, request: TranscriptionRequest) -> Iterator[Segment]:
        language, samples = self._code_of(request.language), request.samples()
        options: dict[str, Any] = {
            "return_timestamps": True,
            "return_segments": True,
            "temperature": request.temperature if request.temperature >= _GREEDY_BELOW else 0.0,
        }
        if request.prompt:
            ids = self._processor.get_prompt_ids(request.prompt, return_tensors="pt").to(self._device)
            options["prompt_ids"] = torch.cat([ids[:1], ids[1:][-_MOST_PROMPT_TOKENS:]])
        end = 0
        while (start := end) < len(samples):
            if _is_wordless(samples[start : (end := _window_end(samples, start))]):
                continue
            heard = self._processor(
                samples[start:end], sampling_rate=SPEECH_RATE, return_tensors="pt", return_attention_mask=True
            )
            with torch.inference_mode():
                features = heard.input_features.to(self._device, self._dtype)
                # Encoded once, for both the language and the words.
                encoded = {"encoder_outputs": self._model.get_encoder()(features)}
                language = language or self._detect(encoded)
                task = {"language": language, "task": "transcribe"} if self._languages else {}
                torch.manual_seed(0)  # so that a call which is run again gives the same segments
                found = self._model.generate(**encoded, **task, **options, force_unique_generate_call=True)
            segments = found["segments"][0]
            yield from self._segments(segments, start / SPEECH_RATE, end / SPEECH_RATE, language)
            end = self._heard_until(segments, start, end)

    def _heard_until(self, segments: list[dict[str, Any]], start: int, end: int) -> int:
        """By ending on two timestamps, Whisper says that more follows from there."""
        last = segments[-1]["tokens"][-2:].tolist() if segments else []
        if len(last) < 2 or min(last) <= self._model.generation_config.no_timestamps_token_id:
            return end
        stop = start + round(float(segments[-1]["end"]) * SPEECH_RATE)
        return stop if start + SPEECH_RATE <= stop < end - _PAUSE else end

    def _segments(self, found: list[dict[str, Any]], offset: float, limit: float, language: str) -> Iterator[Segment]:
        for own in found:
            if (text := self._processor.decode(own["tokens"], skip_special_tokens=True)).strip():
                start, end = (min(round(offset + float(own[name]), 2), limit) for name in ("start", "end"))
                yield Segment(text, start, end, LANGUAGES[language])

    def _code_of(self, language: str | None) -> str:
        """Empty if it is to be detected."""
        if not language:
            return "" if self._languages else "en"
        code = TO_LANGUAGE_CODE.get(language.lower(), language.lower().partition("-")[0])
        if f"<|{code}|>" not in (self._languages or ["<|en|>"]):
            raise ValueError(f"this model does not know the language {language[:40]!r}; give a code such as en")
        return str(code)

    def _detect(self, encoded: dict[str, Any]) -> str:
        token_id = int(self._model.detect_language(**encoded))
        return next(name.strip("<|>") for name, own in self._languages.items() if own == token_id)


def _window_end(samples: NDArray[np.float32], start: int) -> int:
    """Whisper hears 30 seconds at once. A window ends at the quietest moment of its last few, between two words."""
    if len(samples) - start <= _WINDOW:
        return len(samples)
    first = start + _WINDOW - _SEARCHED
    energy = np.square(samples[first : first + _SEARCHED], dtype=np.float64).cumsum()
    return first + int((energy[_PAUSE:] - energy[:-_PAUSE]).argmin()) + _PAUSE // 2


def _is_wordless(samples: NDArray[np.float32]) -> bool:
    """Whisper makes up words for silence and hiss. Anything louder is heard, since the detector can miss a song."""
    if (peak := np.abs(samples).max()) < _SILENT_BELOW:
        return True
    frames = samples[: len(samples) - len(samples) % FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    if (np.square(frames).mean(axis=1) > _QUIET_BELOW**2).any():
        return False
    detector = VoiceDetector()
    return all(detector.probability(frame / (2 * peak)) < _VOICELESS_BELOW for frame in frames)
