"""Each field of OpenAI's speech, image and video requests changes the answer, is listed as idle, or gets a 400.

The models here answer with a digest of their request. That the real ones obey it is tested beside them.
"""

import asyncio
import hashlib
import typing

import msgspec
import openai
import pytest
from openai.types import ImageGenerateParams, VideoCreateParams
from openai.types.audio import SpeechCreateParams, TranscriptionCreateParams
from openai.types.chat import ChatCompletionContentPartImageParam, chat_completion_content_part_image_param
from openai.types.responses import ResponseInputImageParam

from continuo.configs.model_entry import ModelEntry
from continuo.engine.media.audio import Encoder, decode
from continuo.entrypoints.protocols.audio import SpeechBody, TranscriptionBody
from continuo.entrypoints.protocols.forms import fields_of_form
from continuo.entrypoints.protocols.pictures import ImagesBody, VideoBody
from continuo.managers.chat.image_parts import IMAGE_PART_FATES
from continuo.managers.vision.placement import take_images
from continuo.plugins import Audio, Picture, Segment, TranscriptionRequest
from support.engines import wait_until
from support.servers import StubModel, serving, stub_catalog

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning")]


class Digest(StubModel):
    async def run(self, request):
        digest = hashlib.shake_128(self.name.encode() + msgspec.msgpack.encode(request))
        if self.category == "asr":
            yield Segment("", 0, 0)
            yield Segment(digest.hexdigest(8), 0, 1)
        elif self.category == "diffusion":
            yield Picture(digest.digest(16 * 16 * 3), 16, 16)
        elif any(map(str.isalnum, request.text)):
            yield Audio(digest.digest(4000), 24_000)


@pytest.fixture(scope="module")
def client():
    entries = [ModelEntry(name=name, category=kind) for kind in ("asr", "tts", "diffusion") for name in "ab"]
    entries = [msgspec.structs.replace(entry, name=f"{entry.category}-{entry.name}") for entry in entries]
    catalog = stub_catalog(Digest, entries)
    with serving(catalog) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def wav(pcm):
    encoder = Encoder("wav")
    return encoder.add(Audio(pcm, 24_000)) + encoder.finish()


def transcribe(client, file=None, **fields):
    create = client.audio.transcriptions.with_raw_response.create
    return create(model="asr-a", file=file or wav(bytes(800)), extra_body=fields).http_response.read()


def speak(client, **fields):
    return client.audio.speech.create(model="tts-a", voice="alloy", input="Hi", extra_body=fields).content


def draw(client, **fields):
    fields = {"seed": 1, "output_format": "jpeg"} | fields
    return client.images.generate(model="diffusion-a", prompt="A fox", extra_body=fields).data


def film(client, **fields):
    job = client.videos.create(model="diffusion-a", prompt="A wave", extra_body={"seed": 1} | fields)
    wait_until(lambda: client.videos.retrieve(job.id).completed_at)
    return client.videos.download_content(job.id).content


def fields_of(kind):
    return {name for member in typing.get_args(kind) or [kind] for name in member.__annotations__}


DIFFUSION_VALUES = {
    "model": "diffusion-b",
    "prompt": "Another",
    "size": "32x32",
    "negative_prompt": "Blur",
    "seed": 2,
    "num_inference_steps": 3,
    "guidance_scale": 2,
}
TRANSCRIPTION_VALUES = {
    "model": "asr-b",
    "file": wav(b"\x01\x10" * 400),
    "language": "fr",
    "languages": ["fr", "de"],
    "prompt": "Hello",
    "keywords": ["Continuo"],
    "hotwords": "Continuo",
    "response_format": "srt",
    "stream": True,
    "temperature": 0.5,
    "seed": 1,
    "top_p": 0.5,
    "top_k": 2,
    "min_p": 0.1,
    "repetition_penalty": 1.3,
    "chunking_strategy": {"type": "server_vad", "threshold": 0.9},
    "timestamp_granularities": ["segment", "word"],
}
SPEECH_VALUES = {
    "model": "tts-b",
    "input": "Bye",
    "voice": {"id": "bob"},
    "response_format": "wav",
    "speed": 2,
    "stream_format": "sse",
}
IMAGE_VALUES = {"n": 2, "response_format": "url", "output_format": "png", "output_compression": 10}
VIDEO_VALUES = {"seconds": "8", "num_frames": 5, "fps": 8, "input_reference": {"image_url": "data:,"}}
ROUTES = {
    transcribe: (TranscriptionCreateParams, TranscriptionBody, TRANSCRIPTION_VALUES),
    speak: (SpeechCreateParams, SpeechBody, SPEECH_VALUES),
    draw: (ImageGenerateParams, ImagesBody, DIFFUSION_VALUES | IMAGE_VALUES),
    film: (VideoCreateParams, VideoBody, DIFFUSION_VALUES | VIDEO_VALUES),
}


@pytest.mark.parametrize("call", ROUTES, ids=lambda call: call.__name__)
def test_every_field_meets_its_fate(client, call):
    params, body, values = ROUTES[call]
    plain = call(client)
    for name in sorted(fields_of(params) | set(values) | set(body.fates)):
        if (fate := body.fates.get(name)) is None:
            assert name in values, f"{name} has no fate"
            assert call(client, **{name: values[name]}) != plain, name
        elif fate.kind == "refused":
            with pytest.raises(openai.BadRequestError, match=f"{name} is not supported"):
                call(client, **{name: values.get(name, "something")})
    idle = {name: "something" for name, fate in body.fates.items() if fate.kind == "no effect" and name != "stream"}
    harmless = {name: fate.unless[0] for name, fate in body.fates.items() if fate.unless}
    assert call(client, **idle, **harmless) == plain


@pytest.mark.parametrize("call", [draw, film])
def test_width_and_height_are_a_size(client, call):
    assert call(client, width=32, height=48) == call(client, size="32x48") == call(client, size="32x32", height=48)
    with pytest.raises(openai.BadRequestError, match="both width and height"):
        call(client, width=32)


def test_segment_granularity_is_accepted_without_brackets(client):
    assert transcribe(client, timestamp_granularities="segment") == transcribe(client)


def test_a_form_loses_no_repeated_or_bracketed_value():
    items = [("a", "word"), ("a", "segment"), ("b[]", "1"), ("c[d]", "2"), ("e", ""), ("f", "3"), ("f", "3")]
    assert fields_of_form(items) == {"a": ["word", "segment"], "b": ["1"], "c": {"d": "2"}, "f": "3"}


def test_fields_that_cannot_both_be_honoured_are_refused(client):
    for fields in ({"stream": True, "response_format": "srt"}, {"language": "en", "languages": ["fr"]}):
        with pytest.raises(openai.BadRequestError, match=r"cannot be streamed|either language"):
            transcribe(client, **fields)


def test_a_segment_with_no_text_is_not_sent(client):
    assert transcribe(client, response_format="srt").count(b"-->") == 1


def test_a_plugins_service_gets_no_segment_without_text():
    catalog = stub_catalog(Digest, [ModelEntry(name="a", category="asr")])

    async def has_text():
        return [bool(segment.text) async for segment in catalog.run("asr", "a", TranscriptionRequest(b""))]

    assert asyncio.run(has_text()) == [True]


@pytest.mark.parametrize("form", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
def test_speech_with_nothing_to_say_is_silence_that_plays(client, form):
    data = speak(client, input="...", response_format=form)
    pcm = data if form == "pcm" else decode(data, 1)
    assert len(pcm) > 4000
    assert not any(pcm)


def test_every_field_of_an_image_part_has_a_fate():
    url_object = chat_completion_content_part_image_param.ImageURL
    for kind in (ChatCompletionContentPartImageParam, url_object, ResponseInputImageParam):
        assert fields_of(kind) <= set(IMAGE_PART_FATES)

    def sources(part):
        return take_images([{"role": "user", "content": [part]}], "<image>")[1]

    for name, fate in IMAGE_PART_FATES.items():
        outside = {"type": "input_image", "image_url": "data:,", name: "something"}
        inside = {"type": "image_url", "image_url": {"url": "data:,", name: "something"}}
        for part in (outside, inside):
            if fate.kind == "no effect":
                assert sources(part) == ["data:,"]
            elif fate.kind == "refused":
                with pytest.raises(ValueError, match=f"{name} is not supported"):
                    sources(part)
