"""OpenAI's routes for speech to text, and text to speech."""

import asyncio
import base64
import contextlib
from collections.abc import AsyncGenerator

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec.structs import replace

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.reading import is_multipart, read_body, read_form, unless_disconnected, wait_for_model
from continuo.entrypoints.http.streaming import ChunkedResponse
from continuo.entrypoints.protocols import sse
from continuo.entrypoints.protocols.audio import SpeechBody, TranscriptionBody, text_of, transcript
from continuo.entrypoints.protocols.bodies import openapi_body
from continuo.managers.plugins import SPEECH_RATE, Segment


def add_audio_routes(app: FastAPI, catalog: Catalog) -> None:
    """Adds the routes. They import PyAV only once a model has loaded, which shows that the extra is installed."""
    max_bytes = catalog.settings.max_body_bytes

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        if not is_multipart(request):
            raise InvalidRequestError("send the audio as multipart/form-data, in a field named file", "file")
        body = await read_form(request, max_bytes, TranscriptionBody)
        transcription = _Transcription(catalog, body)
        await wait_for_model(request, catalog, catalog.find("asr", body.model))
        if body.stream:
            return ChunkedResponse(transcription.events(), sse.MEDIA_TYPE)
        return await unless_disconnected(request, transcription.whole())

    @app.post("/v1/audio/speech", openapi_extra=openapi_body(SpeechBody, samples=False))
    async def speak(request: Request) -> Response:
        body = await read_body(request, max_bytes, SpeechBody)
        speech_request = body.request()
        await wait_for_model(request, catalog, catalog.model_for("tts", body.model, speech_request))
        from continuo.engine.media.audio import Encoder

        encoder = Encoder(body.response_format)

        async def encoded_audio() -> AsyncGenerator[bytes, None]:
            async with contextlib.aclosing(catalog.run("tts", body.model, speech_request)) as sentences:
                async for audio in sentences:
                    yield await asyncio.to_thread(encoder.add, audio)
            yield encoder.finish()

        if body.stream_format == "sse":
            return ChunkedResponse(_speech_events(encoded_audio()), sse.MEDIA_TYPE)
        return ChunkedResponse(encoded_audio(), encoder.media_type)


async def _speech_events(chunks: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(chunks):
        async for chunk in chunks:
            yield sse.frame({"type": "speech.audio.delta", "audio": base64.b64encode(chunk).decode()})
    yield sse.frame({"type": "speech.audio.done"})


class _Transcription:
    """One request for a transcript."""

    def __init__(self, catalog: Catalog, body: TranscriptionBody) -> None:
        self._catalog = catalog
        self._body = body
        self._options = body.request()
        self._seconds = 0.0  # of audio, known once it has been decoded

    async def whole(self) -> Response:
        segments = [segment async for segment in self._segments()]
        reply = transcript(segments, self._body.response_format, self._seconds)
        return PlainTextResponse(reply) if isinstance(reply, str) else json_response(reply)

    async def events(self) -> AsyncGenerator[bytes, None]:
        sent: list[Segment] = []
        async with contextlib.aclosing(self._segments()) as segments:
            async for segment in segments:
                text = segment.text if sent else segment.text.lstrip()
                yield sse.frame({"type": "transcript.text.delta", "delta": text})
                sent.append(segment)
        yield sse.frame({"type": "transcript.text.done", "text": text_of(sent)})

    async def _segments(self) -> AsyncGenerator[Segment, None]:
        from continuo.engine.media.audio import decode

        catalog = self._catalog
        with catalog.admission.admit(1):
            pcm = await asyncio.to_thread(decode, self._body.file, catalog.settings.max_audio_seconds)
            self._seconds = len(pcm) / 2 / SPEECH_RATE  # two bytes a sample
            request = replace(self._options, pcm=pcm)
            async with contextlib.aclosing(catalog.run_admitted("asr", self._body.model, request)) as segments:
                async for segment in segments:
                    yield segment
