"""Images in prompts."""

import asyncio
import contextlib
import http.server
import logging
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import peft
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from PIL import Image
from transformers import AutoModelForImageTextToText

from continuo import AsyncEngine, Engine
from continuo.engine.images.pixels import open_image, tiles_of, upright_rgb
from continuo.engine.images.sources import ImageReader
from support.checkpoints import make_adapter
from support.engines import answers, assert_drained, children, inline, stats
from support.servers import serving
from support.vision import ask, data_url, file_of, largest_error, make_vision_checkpoint, picture

GREEDY = {"temperature": 0, "max_tokens": 6, "allowed_token_ids": range(400), "logprobs": 5}
WIDE = picture(70, 45)
TALL = picture(20, 130, 1)
CHATS = [ask("Look: ", WIDE, "What is it?"), ask(TALL, WIDE, "And these?"), ask("No picture.")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return SimpleNamespace(folder=folder, processor=make_vision_checkpoint(folder))


@pytest.fixture(scope="module")
def vision_engine(model):
    with inline(model.folder, dtype="float32", max_image_pixels=40_000) as engine:
        yield engine


def oracle_of(folder):
    return AutoModelForImageTextToText.from_pretrained(folder).eval()


def test_chats_match_transformers(model, vision_engine):
    for messages, result in zip(CHATS, vision_engine.chat(CHATS, GREEDY), strict=True):
        assert largest_error(oracle_of(model.folder), model.processor, messages, result) < 1e-3
    plain = {"prompt": "[user] Look: <image>What is it?</s>[assistant] ", "multi_modal_data": {"image": WIDE}}
    assert answers(vision_engine.generate(plain, GREEDY)) == answers(vision_engine.chat(CHATS[0], GREEDY))
    assert vision_engine.tokenize(CHATS[0]) == vision_engine.chat(CHATS[0], GREEDY)[0].prompt_token_ids


def test_an_adapter_reaches_the_tower_too(model, tmp_path):
    adapter = make_adapter(tmp_path, oracle_of(model.folder), target_modules="all-linear")
    with inline(model.folder, dtype="float32", lora_modules={"a": adapter}) as engine:
        plain, result = engine.chat(CHATS[:1] * 2, [GREEDY, GREEDY | {"lora": "a"}])
    assert largest_error(oracle_of(model.folder), model.processor, CHATS[0], plain) < 1e-3
    adapted = peft.PeftModel.from_pretrained(oracle_of(model.folder), adapter)
    assert largest_error(adapted, model.processor, CHATS[0], result) < 1e-3


@settings(max_examples=60)
@given(st.integers(4, 200), st.integers(4, 200), st.sampled_from([0, 32, 75, 128]), st.booleans())
def test_tiles_equal_the_processors(model, vision_engine, width, height, edge, splits):
    image = picture(width, height)
    vision = vision_engine.client.model_config.vision
    vision = replace(vision, design=replace(vision.design, longest_edge=edge, splits=splits))
    options = {"size": {"longest_edge": edge or 1}, "do_resize": bool(edge), "do_image_splitting": splits}
    expected = model.processor.image_processor([image], do_rescale=False, do_normalize=False, **options)[
        "pixel_values"
    ][0]
    assert np.array_equal(tiles_of(file_of(image), vision).transpose(0, 3, 1, 2), expected)


def test_an_image_is_encoded_once_and_keys_its_prefix(model, caplog):
    before = "the quick brown fox " * 12
    first, other = (ask(before, image, "What is it?") for image in (WIDE, picture(70, 45, 9)))
    with inline(model.folder, log_level="debug") as engine, caplog.at_level(logging.DEBUG, "continuo"):
        cold, _ = engine.chat([first, ask(WIDE)], GREEDY | {"n": 2})
        warm, changed = engine.chat([first, other], GREEDY | {"n": 2})
        assert caplog.text.count("encoded an image") == 2
        engine.chat(first, GREEDY | {"cache_salt": "another tenant"})
        assert caplog.text.count("encoded an image") == 3
    start = cold.prompt_token_ids.index(model.processor.image_token_id)
    assert warm.num_cached_tokens > start
    assert changed.num_cached_tokens == start // 16 * 16
    assert warm.outputs == cold.outputs
    assert changed.outputs != cold.outputs


def test_the_same_answer_under_pressure_with_no_room_for_features(model, vision_engine, monkeypatch):
    monkeypatch.setattr("continuo.engine.worker.vision.encoder_cache.CACHE_BYTES", 1)
    params = [GREEDY | {"max_tokens": 90, "ignore_eos": True, "regex": "[a-z]+" if i % 2 else None} for i in range(6)]
    tight = {"kv_cache_tokens": 400, "max_num_batched_tokens": 7, "speculative_config": {"model": model.folder}}
    with inline(model.folder, dtype="float32", async_scheduling=True, enable_prefix_caching=False, **tight) as engine:
        dropped = [engine.stream(ask(picture(50, 50, seed)), {"n": 2}) for seed in range(4)]
        for stream in dropped:
            stream.abort()
        assert answers(engine.chat(CHATS * 2, params)) == answers(vision_engine.chat(CHATS * 2, params))
        assert stats(engine).preemptions
        assert_drained(engine)


@pytest.mark.slow
def test_an_image_outlives_its_worker(model):
    params = {"seed": 1, "max_tokens": 700, "ignore_eos": True}
    with Engine(model.folder) as engine:
        stream = engine.stream(CHATS[0], params)
        tokens = next(stream).token_ids
        children(engine)["worker"].kill()
        tokens = tokens + [token for delta in stream for token in delta.token_ids]
        assert tokens == engine.chat(CHATS[0], params)[0].token_ids


def test_every_protocol_takes_an_image(model, vision_engine):
    url = data_url(WIDE)
    expected = vision_engine.chat(ask(WIDE, "Hi"), {"temperature": 0, "max_tokens": 9})[0].text
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    engine = AsyncEngine(model.folder, orchestrator="inline", dtype="float32")
    with serving(engine) as base:

        def post(path, field, image):
            messages = [{"role": "user", "content": [image, {"type": "text", "text": "Hi"}]}]
            return httpx.post(f"{base}/v1/{path}", json={field: messages, "temperature": 0, "max_tokens": 9}).json()

        chat = post("chat/completions", "messages", {"type": "image_url", "image_url": {"url": url, "detail": "auto"}})
        response = post("responses", "input", {"type": "input_image", "image_url": url})
        message = post("messages", "messages", {"type": "image", "source": source})
    asyncio.run(engine.close())
    assert chat["choices"][0]["message"]["content"] == expected
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("http://127.0.0.1:1/a.png", "'127.0.0.1' is not in --allowed-media-domains"),
        ("file:///a.png", "must be a data: URL"),
        ("a.png", "must be a data: URL"),
        (None, "must be a URL"),
        ("data:image/png,abc", "must be like"),
        ("data:image/png;base64,a", "base64"),
        (data_url(b"%!PS-Adobe-3.0 EPSF-3.0"), "not in one of the formats"),
        (data_url(file_of(WIDE)[:900]), "damaged"),
        (data_url(Image.new("1", (300, 300))), "300 by 300 pixels"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_image_is_refused(vision_engine, source, message):
    with pytest.raises(ValueError, match=f"image 1 cannot be used: .*{message}"):
        vision_engine.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}]}])


def test_prompts_that_cannot_hold_their_images(vision_engine, engine):
    for messages, params, message in [
        ([{"role": "system", "content": "<image>"}, *ask(WIDE)], {}, "has <image> 2 times"),
        (ask(*[WIDE] * 200), {}, "maximum context length"),
        (ask(WIDE), {"truncate_prompt_tokens": 20}, "would cut an image"),
    ]:
        with pytest.raises(ValueError, match=message):
            vision_engine.chat(messages, params)
    with pytest.raises(ValueError, match="only a vision model"):
        engine.chat(ask(WIDE))


def test_an_image_is_seen_as_a_viewer_shows_it():
    turned = Image.Exif()
    turned[0x0112] = 6
    assert ImageReader((), 10_000)(data_url(file_of(WIDE, "JPEG", exif=turned)))[1:] == (45, 70)
    for image, colour in ((Image.new("RGBA", (2, 2)), 255), (Image.new("I;16", (2, 2), 0x4000), 64)):
        assert upright_rgb(open_image(file_of(image))).getpixel((0, 0)) == (colour,) * 3


@contextlib.contextmanager
def image_host():
    """Serves a picture at /a, and redirects /to/URL there. Yields its port and the paths asked for."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/a": 200, "/absent": 404}.get(self.path, 302))
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.end_headers()
            self.wfile.write(file_of(WIDE))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port, asked
        server.shutdown()


def test_fetching_stays_within_the_allowed_domains(model, vision_engine, monkeypatch):
    with (
        image_host() as (port, asked),
        inline(model.folder, dtype="float32", allowed_media_domains="127.0.0.1") as engine,
    ):
        allowed = f"http://127.0.0.1:{port}"
        other = f"http://localhost:{port}"

        def chat(url):
            return engine.chat([{"role": "user", "content": [{"type": "image_url", "image_url": url}]}], GREEDY)

        assert answers(chat(f"{allowed}/to/{allowed}/a")) == answers(vision_engine.chat(ask(WIDE), GREEDY))
        asked.clear()
        for url, message in [
            (f"{allowed}/to/{other}/a", "'localhost' is not in"),
            (f"http://127.0.0.1@localhost:{port}/a", "'localhost' is not in"),
            (f"{allowed}/loop", "redirected more than"),
            (f"{allowed}/absent", "status 404"),
        ]:
            with pytest.raises(ValueError, match=message):
                chat(url)
        assert "/a" not in asked
        monkeypatch.setattr("continuo.engine.images.sources.MAX_IMAGE_BYTES", 100)
        with pytest.raises(ValueError, match="larger than 100 bytes"):
            chat(f"{allowed}/a")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about masked lanes
def test_the_triton_kernels(model):
    messages = ask(TALL, "Hi")
    with inline(model.folder, dtype="float32", kernels="triton", kv_cache_tokens=1024, max_num_seqs=2) as engine:
        (result,) = engine.chat(messages, GREEDY | {"max_tokens": 2})
    assert largest_error(oracle_of(model.folder), model.processor, messages, result) < 1e-3
