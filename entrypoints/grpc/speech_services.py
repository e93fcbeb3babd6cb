"""gRPC's transcription, synthesis and conversation. They import the speech extra only once its models have loaded."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from continuo.configs.errors import InvalidRequestError, TooLargeError
from continuo.entrypoints.grpc.schema import messages
from continuo.entrypoints.grpc.text_services import sampling_params, write_all
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.protocols.audio import speech_request
from continuo.managers.plugins import TranscriptionRequest


class _Service:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog


class Transcription(_Service):
    async def Transcribe(self, requests: AsyncIterator[Any], context: Any) -> None:
        catalog = self._catalog
        config = await _config(requests)
        await catalog.ready(catalog.find("asr", config.model))
        from continuo.entrypoints.hosting.live_transcription import detect_utterances, transcribe_utterances

        options = TranscriptionRequest(b"", config.language or None, config.prompt or None)
        with catalog.admission.admit(1):
            if config.is_file:
                pcm = await self._decode_file(requests)
                segments = catalog.run_admitted("asr", config.model, replace(options, pcm=pcm))
            else:
                utterances = detect_utterances(_audio(requests), config.sample_rate, config.silence_ms)
                segments = transcribe_utterances(catalog, config.model, options, utterances)
            await write_all(context, messages.Segment, segments)

    async def _decode_file(self, requests: AsyncIterator[Any]) -> bytes:
        from continuo.engine.media.audio import decode

        settings = self._catalog.settings
        data = bytearray()
        async for chunk in _audio(requests):
            data += chunk
            if len(data) > settings.max_body_bytes:
                raise TooLargeError(f"the file is larger than {settings.max_body_bytes} bytes (--max-body-bytes)")
        return await asyncio.to_thread(decode, bytes(data), settings.max_audio_seconds)


class Synthesis(_Service):
    async def Synthesize(self, request: Any, context: Any) -> None:
        speed = request.speed if request.HasField("speed") else 1.0
        speech = speech_request(request.text, request.voice, speed)
        await write_all(context, messages.Audio, self._catalog.run("tts", request.model, speech))


class Conversation(_Service):
    async def Converse(self, requests: AsyncIterator[Any], context: Any) -> None:
        catalog = self._catalog
        config = await _config(requests)
        await catalog.ready(
            catalog.find("asr", config.asr_model),
            catalog.find("llm", config.llm_model),
            catalog.find("tts", config.tts_model),
        )
        from continuo.entrypoints.hosting import conversation
        from continuo.entrypoints.hosting.live_transcription import detect_utterances

        output_rate = config.output_sample_rate or conversation.Setup.output_rate
        if not 8000 <= output_rate <= 192_000:
            raise InvalidRequestError("output_sample_rate must be from 8000 to 192000")
        setup = conversation.Setup(
            asr_model=config.asr_model,
            llm_model=config.llm_model,
            tts_model=config.tts_model,
            system=config.system,
            language=config.language or None,
            voice=config.voice,
            output_rate=output_rate,
            params=sampling_params(config.sampling),
        )
        write_lock = asyncio.Lock()  # gRPC takes one write at a time

        async def write(event: conversation.Event) -> None:
            async with write_lock:
                await context.write(messages.ConverseEvent(kind=event.kind.upper(), text=event.text, audio=event.audio))

        async def send(event: conversation.Event) -> None:
            task = asyncio.create_task(write(event))
            task.add_done_callback(_ignore_error)
            await asyncio.shield(task)

        with catalog.admission.admit(1):
            utterances = detect_utterances(_audio(requests), config.sample_rate, config.silence_ms)
            async with contextlib.aclosing(utterances):
                await conversation.Conversation(catalog, setup, send).run(utterances)


def _ignore_error(task: asyncio.Task[None]) -> None:
    """Keeps asyncio from logging the error of a task whose caller has been cancelled."""
    if not task.cancelled():
        task.exception()


async def _config(requests: AsyncIterator[Any]) -> Any:
    """Returns the config that a stream of requests begins with."""
    first = await anext(requests, None)
    if first is None or not first.HasField("config"):
        raise InvalidRequestError("the first message must be the config")
    return first.config


async def _audio(requests: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    async for request in requests:
        if request.HasField("config"):
            raise InvalidRequestError("only the first message can be a config")
        yield request.audio
