"""A spoken conversation: each of the user's turns is transcribed, answered and spoken, until the user speaks again.

Speech is synthesised faster than real time, but sent in real time. So a client has little left to play when the user
interrupts, and the history holds only the sentences that the user began to hear.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from continuo.configs.errors import InvalidRequestError
from continuo.engine.media.audio import OUTPUT_RATE, Resampler
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.managers.plugins import SPEECH_RATE, SpeechRequest, TextRequest, TranscriptionRequest
from continuo.managers.speech.sentences import SentenceCutter
from continuo.managers.speech.utterances import Began, Utterance
from continuo.managers.validation import check_for_any_model

_CHUNK_S = 0.04  # the audio in one message
_LEAD_S = 0.15  # how far ahead of playback it is sent
_BYTES_PER_SAMPLE = 2
_DEFAULT_MAX_TOKENS = 256
_MAX_UNTRANSCRIBED_BYTES = 300 * SPEECH_RATE * _BYTES_PER_SAMPLE  # five minutes


class Event(NamedTuple):
    """Something that the client is told during a conversation."""

    kind: Literal["speech_started", "speech_ended", "transcript", "sentence", "audio", "turn_ended", "interrupted"]
    text: str = ""
    audio: bytes = b""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The models and options that a client chose for a conversation."""

    asr_model: str = ""
    llm_model: str = ""
    tts_model: str = ""
    system: str = ""
    language: str | None = None
    voice: str | None = None
    output_rate: int = OUTPUT_RATE
    params: dict[str, Any] = field(default_factory=dict)


class Conversation:
    """Transcribes each of a user's turns, generates an answer, and speaks it."""

    def __init__(self, catalog: Catalog, setup: Setup, send: Callable[[Event], Awaitable[None]]) -> None:
        """Starts with no history. `send` delivers an event to the client, and a cancellation must not cut it short."""
        self._catalog = catalog
        self._setup = setup
        self._send = send
        self._history: list[dict[str, str]] = []
        self._untranscribed = b""
        self._transcribed = ""  # the text so far of the user's current turn

    async def run(self, speech: AsyncIterator[Began | Utterance]) -> None:
        """Answers each of the user's turns. Returns once the audio has ended and the last one has been answered."""
        await self._check_setup()
        turn: asyncio.Task[None] | None = None
        async with _first_error() as tasks:
            async for event in speech:
                if isinstance(event, Began):
                    if turn and turn.cancel():
                        await asyncio.wait([turn])
                        await self._send(Event("interrupted"))
                    await self._send(Event("speech_started"))
                    continue
                # A turn that was interrupted before it was transcribed was only a pause in this one.
                self._untranscribed += event.pcm
                if len(self._untranscribed) > _MAX_UNTRANSCRIBED_BYTES:
                    await self._transcribe()
                if not event.is_cut:
                    await self._send(Event("speech_ended"))
                    turn = tasks.create_task(self._answer())

    async def _check_setup(self) -> None:
        """Refuses a bad setup before the user speaks. Only a plugin knows its voices and languages, so try them."""
        setup = self._setup
        run = self._catalog.run_admitted
        check_for_any_model(setup.params)
        trials = []
        if setup.voice:
            trials.append(run("tts", setup.tts_model, SpeechRequest("Hi.", setup.voice)))
        if setup.language:
            trials.append(run("asr", setup.asr_model, TranscriptionRequest(bytes(SPEECH_RATE), setup.language)))
        for replies in trials:
            async with contextlib.aclosing(replies):
                await anext(replies, None)

    async def _transcribe(self) -> None:
        request = TranscriptionRequest(self._untranscribed, self._setup.language)
        segments = [segment async for segment in self._catalog.run_admitted("asr", self._setup.asr_model, request)]
        self._transcribed += "".join(segment.text for segment in segments)
        self._untranscribed = b""

    async def _answer(self) -> None:
        """Runs one turn. Generation, synthesis and playback overlap, joined by queues that end with None."""
        if self._untranscribed:
            await self._transcribe()
        said = self._transcribed.strip()
        self._transcribed = ""
        if said:
            self._remember("user", said)
        await self._send(Event("transcript", said))
        if said:
            sentences = asyncio.Queue[str | None]()
            spoken = asyncio.Queue[tuple[str, bytes] | None](maxsize=1)
            async with _first_error() as tasks:
                tasks.create_task(self._generate(sentences))
                tasks.create_task(self._synthesize(sentences, spoken))
                tasks.create_task(self._play(spoken))
        await self._send(Event("turn_ended"))

    async def _generate(self, sentences: asyncio.Queue[str | None]) -> None:
        """Queues the LLM's answer, a sentence at a time. If the history is too long, its oldest turns are dropped."""
        setup = self._setup
        cutter = SentenceCutter()
        system = [{"role": "system", "content": setup.system}] if setup.system else []
        while True:
            params = {"max_tokens": _DEFAULT_MAX_TOKENS} | setup.params
            request = TextRequest(messages=[*system, *map(dict, self._history)], params=params)
            try:
                async with contextlib.aclosing(self._catalog.run_admitted("llm", setup.llm_model, request)) as deltas:
                    async for delta in deltas:
                        for sentence in cutter.feed(delta.text):
                            sentences.put_nowait(sentence)
                break
            except InvalidRequestError as error:
                if error.code != "context_length_exceeded" or len(self._history) < 3:
                    raise
                # Drop about half at once, since every drop loses the cached prefix.
                exchanges = max(len(self._history) // 4, 1)
                del self._history[: 2 * exchanges]
        for sentence in cutter.feed("", is_last=True):
            sentences.put_nowait(sentence)
        sentences.put_nowait(None)

    async def _synthesize(
        self, sentences: asyncio.Queue[str | None], spoken: asyncio.Queue[tuple[str, bytes] | None]
    ) -> None:
        setup = self._setup
        while sentence := await sentences.get():
            resampler = Resampler(setup.output_rate)
            replies = self._catalog.run_admitted("tts", setup.tts_model, SpeechRequest(sentence, setup.voice))
            parts = [resampler.feed(audio.pcm, audio.sample_rate) async for audio in replies]
            await spoken.put((sentence, b"".join([*parts, resampler.flush()])))
        await spoken.put(None)

    async def _play(self, spoken: asyncio.Queue[tuple[str, bytes] | None]) -> None:
        """Sends each sentence and its audio, in real time."""
        rate = self._setup.output_rate
        chunk_bytes = _BYTES_PER_SAMPLE * round(rate * _CHUNK_S)
        played_by = 0.0  # when the client will have played all that it has been sent
        while item := await spoken.get():
            sentence, pcm = item
            for start in range(0, max(len(pcm), 1), chunk_bytes):
                await asyncio.sleep(played_by + _CHUNK_S - _LEAD_S - time.monotonic())
                if start == 0:
                    self._remember("assistant", sentence)
                    await self._send(Event("sentence", sentence))
                chunk = pcm[start : start + chunk_bytes]
                await self._send(Event("audio", audio=chunk))
                played_by = max(played_by, time.monotonic()) + len(chunk) / _BYTES_PER_SAMPLE / rate

    def _remember(self, role: str, text: str) -> None:
        """Adds text to the history. It joins the last message if that has the same role, as some templates require."""
        if self._history and self._history[-1]["role"] == role:
            self._history[-1]["content"] += f" {text}"
        else:
            self._history.append({"role": role, "content": text})


@contextlib.asynccontextmanager
async def _first_error() -> AsyncIterator[asyncio.TaskGroup]:
    """Yields a task group that raises its first error by itself, not in an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
