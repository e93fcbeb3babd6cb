"""OpenAI's transcriptions and speech: their bodies, and a transcript's formats."""

import html
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.configs.fates import Fates
from continuo.entrypoints.protocols.bodies import Body, Json, without_nulls
from continuo.entrypoints.protocols.media_fates import SPEECH_FATES, TRANSCRIPTION_FATES
from continuo.managers.plugins import Segment, SpeechRequest, TranscriptionRequest
from continuo.managers.validation import Fields

_MAX_SPEECH_LENGTH = 4096  # characters, as OpenAI has it
_SAMPLING_FIELDS = ("seed", "top_p", "top_k", "min_p", "repetition_penalty")


class TranscriptionBody(Body, kw_only=True):
    fates: ClassVar[Fates] = TRANSCRIPTION_FATES
    file: bytes
    language: str | None = None
    languages: str | list[str] = ""
    prompt: str | None = None
    keywords: str | list[str] = ""
    hotwords: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=-1, le=2**63 - 1)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] | None = None

    def request(self) -> TranscriptionRequest:
        """Returns the plugin's request without the audio, which has yet to be decoded."""
        if self.stream and self.response_format not in ("json", "text"):
            raise InvalidRequestError(f"a transcript as {self.response_format} cannot be streamed", "stream")
        if self.language and self.languages:
            raise InvalidRequestError("give either language or languages", "languages")
        languages = _as_tuple(self.languages)
        language = self.language
        if len(languages) == 1:
            language = languages[0]
            languages = ()
        return TranscriptionRequest(
            pcm=b"",
            language=language or None,
            prompt=self.prompt,
            temperature=self.temperature,
            languages=languages,
            keywords=_as_tuple(self.keywords) + _as_tuple(self.hotwords),
            params=without_nulls({name: getattr(self, name) for name in _SAMPLING_FIELDS}),
            wants_scores=self.response_format == "verbose_json",
        )


class VoiceId(msgspec.Struct):
    id: str


class SpeechBody(Body, kw_only=True):
    fates: ClassVar[Fates] = SPEECH_FATES
    input: str
    voice: str | VoiceId = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = 1.0
    stream_format: Literal["audio", "sse"] = "audio"

    def request(self) -> SpeechRequest:
        voice = self.voice if isinstance(self.voice, str) else self.voice.id
        return speech_request(self.input, voice, self.speed)


def _as_tuple(texts: str | list[str]) -> tuple[str, ...]:
    return tuple(filter(None, [texts] if isinstance(texts, str) else texts))


def speech_request(text: str, voice: str, speed: Any) -> SpeechRequest:
    """Checks the fields of a request for speech, from HTTP or from gRPC."""
    fields = Fields({"input": text, "voice": voice, "speed": speed})
    if not text.strip():
        raise InvalidRequestError("there is no text to speak", "input")
    return SpeechRequest(
        text=fields.text("input", _MAX_SPEECH_LENGTH),
        voice=fields.text("voice", 256),
        speed=fields.number("speed", 1, 0.25, 4),
    )


def text_of(segments: list[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()


def transcript(segments: list[Segment], response_format: str, seconds: float) -> Json | str:
    """Returns a whole transcript of `seconds` of audio, as JSON or as plain text."""
    if response_format == "srt":
        return _srt(segments)
    if response_format == "vtt":
        return _vtt(segments)
    if response_format == "text":
        return text_of(segments) + "\n"
    reply: Json = {"text": text_of(segments), "usage": {"type": "duration", "seconds": seconds}}
    if response_format == "verbose_json":
        reply["task"] = "transcribe"
        reply["language"] = segments[0].language if segments else ""
        reply["duration"] = seconds
        reply["segments"] = [
            {"id": index, "start": segment.start, "end": segment.end, "text": segment.text}
            | (msgspec.structs.asdict(segment.scores) if segment.scores else {})
            for index, segment in enumerate(segments)
        ]
    return reply


def _srt(segments: list[Segment]) -> str:
    cues = []
    for number, segment in enumerate(segments, start=1):
        cues.append(f"{number}\n{_cue_times(segment, ',')}\n{_cue_text(segment)}\n")
    return "\n".join(cues)


def _vtt(segments: list[Segment]) -> str:
    cues = ["WEBVTT\n"]
    for segment in segments:
        text = html.escape(_cue_text(segment), quote=False)
        cues.append(f"{_cue_times(segment, '.')}\n{text}\n")
    return "\n".join(cues)


def _cue_text(segment: Segment) -> str:
    """Returns a segment's text on one line and with no arrow, since a blank line or an arrow could end its cue."""
    return " ".join(segment.text.replace("-->", "->").split())


def _cue_times(segment: Segment, decimal_mark: str) -> str:
    def timestamp(seconds: float) -> str:
        whole, milliseconds = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{timestamp(segment.start)} --> {timestamp(segment.end)}"
