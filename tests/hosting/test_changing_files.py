"""A server's models stay those that it started with, and its clients learn none of its paths."""

import asyncio
import contextlib
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.hosting import Hosting
from continuo.configs.model_entry import ModelEntry
from continuo.configs.server_paths import hide_from_clients, without_paths
from continuo.engine.pinning import pins
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.protocols.errors import anthropic_error, openai_error
from continuo.managers.plugins import TextRequest
from support import plugins
from support.engines import wait_until
from support.hosting import hosting, plugin
from support.pinning import empty, write_into
from support.servers import serving


@pytest.fixture
def words(tmp_path):
    (folder := tmp_path / "words").mkdir()
    (folder / "words.txt").write_text("first")
    return folder


def reciter(folder, **fields):
    kind = "support.plugins:Reciter"
    return ModelEntry(name="reciter", category="llm", plugin_class=kind, parameters={"model": str(folder)}, **fields)


def catalog_of(*entries, **settings):
    return contextlib.closing(Catalog(Hosting.of_entries(list(entries), settings)))


def say(catalog, name, prompt="the", **params):
    async def collect():
        deltas = catalog.run("llm", name, TextRequest(prompt=prompt, params=params))
        return "".join([delta.text async for delta in deltas])

    return asyncio.run(collect())


def kill(model):
    psutil.Process(model.processes()[0]["pid"]).kill()


def test_a_lazy_model_and_a_restarted_plugin_load_what_was_there_at_the_start(words, tiny_copy, engine, monkeypatch):
    (working := words.with_name("working")).mkdir()
    monkeypatch.chdir(working)
    lazy_engine = ModelEntry(name="tiny", category="llm", lazy=True, parameters={"model": "../model"})
    params = {"max_tokens": 8, "seed": 1}
    with catalog_of(reciter("../words", lazy=True), lazy_engine, orchestrator="inline") as catalog:
        wait_until(lambda: catalog.models[0]._sources._pinned and catalog.models[1]._sources._sources)
        (words / "words.txt").write_text("second")
        write_into(tiny_copy / "model.safetensors")
        (tiny_copy / "tokenizer.json").write_text("junk")
        working.rmdir()
        assert say(catalog, "tiny", **params) == engine.generate("the", params)[0].text
        assert say(catalog, "reciter") == "first"
        shutil.rmtree(words)
        kill(catalog.models[0])
        assert say(catalog, "reciter") == "first"


def test_a_plugin_whose_large_model_is_lost_fails_and_names_no_path(words, monkeypatch, caplog):
    monkeypatch.setattr(pins, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(pins, "COPIED_BYTES", 0)
    idle = ModelEntry(name="idle", category="llm", plugin_class="support.plugins:Parrot", lazy=True)
    with catalog_of(reciter(words), idle, max_restarts=1) as catalog, serving(catalog) as url:

        def ask(prompt):
            return httpx.post(f"{url}/v1/completions", json={"prompt": prompt}, timeout=60)

        assert ask("the").json()["choices"][0]["text"] == "first"
        replies = [ask("REFUSE"), ask("RAISE")]
        (words / "words.txt").write_text("other")
        kill(catalog.models[0])
        replies += [ask("the"), httpx.get(f"{url}/server_info")]
        wait_until(lambda: str(words) in caplog.text)
    assert [reply.status_code for reply in replies] == [400, 500, 503, 200]
    assert "<path> have changed since they were loaded" in replies[2].text
    for reply in replies:
        assert "<path>" in reply.text
        assert not any(str(path) in reply.text for path in (words.parent, Path(plugins.__file__).parent))
    assert plugins.__file__ in caplog.text


def test_the_routes_that_describe_a_model_name_no_folder(tiny):
    entry = ModelEntry(name="tiny", category="llm", parameters={"model": str(tiny)})
    with catalog_of(entry, orchestrator="inline") as catalog, serving(catalog) as url:
        replies = [httpx.get(url + route, timeout=60) for route in ("/model_info", "/server_info", "/v1/models")]
    assert [reply.json()["model_path"] for reply in replies[:2]] == ["tiny", "tiny"]
    assert not any(str(tiny) in reply.text for reply in replies)


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ("the weights in /srv/m/a.safetensors have changed", "the weights in <path> have changed"),
        ("cannot read /srv/m/config.json: it is gone.", "cannot read <path>: it is gone."),
        ("it is missing from /srv/m.", "it is missing from <path>."),
        ("[Errno 2] No such file: '/srv/my own/a b'", "[Errno 2] No such file: '<path>'"),
        ("no folder /srv/My Own Models/m here", "no folder <path> here"),
        ("in /usr, ~/m, ./m and ../m (ipc:///srv/a)", "in <path>, <path>, <path> and <path> (<path>)"),
        ("no file in voices of mine/a/b.onnx now", "no file in <path> now"),
        ('Traceback (most recent call last):\n  File "a.py", line 1\n    f()\nKeyError: 1', "KeyError: 1"),
        ("POST to /v1/chat/completions or /open_session", None),
        ("#/properties/a of https://a.example/b/c is not image/png", None),
        ("start: /[a-z]+/ /b/ ends </think>, at 3 / 4, of acme/tiny", None),
    ],
)
def test_paths_are_taken_out_of_messages_and_nothing_else_is(message, told):
    hide_from_clients("voices of mine/a")
    assert without_paths(message) == (told or message)
    for translate in (openai_error, anthropic_error):
        for kind in (EngineError, InvalidRequestError):
            assert translate(kind(message))[1]["error"]["message"] == (told or message)


@pytest.mark.slow
def test_a_server_with_stages_outlasts_a_busy_cleaner_and_its_working_folder(tiny, tmp_path, monkeypatch):
    (working := tmp_path / "working").mkdir()
    monkeypatch.chdir(working)
    monkeypatch.setenv("CONTINUO_CACHE", str(tmp_path / "cache"))
    stages = {"model": tiny, "prefill-workers": 1, "decode-workers": 1, "kv-cache-tokens": 512}
    lazy = {"name": "lazy", "lazy": True, "parameters": stages}
    body = {"model": "lazy", "prompt": list(range(5, 105)), "max_tokens": 8, "seed": 1}
    with tempfile.TemporaryDirectory(dir="/tmp") as temporary, ThreadPoolExecutor() as pool:
        monkeypatch.setenv("TMPDIR", temporary)
        with hosting(tmp_path, {"llm": [plugin("parrot", "Parrot"), lazy]}) as host:
            working.rmdir()
            reply = pool.submit(host.http.post, "/v1/completions", json=body, timeout=280)
            for _ in range(2):  # while the workers start
                wait_until(lambda: any(Path(temporary).glob("continuo-*/inbox-3")), 60)
                empty(Path(temporary))
            text = reply.result().json()["choices"][0]["text"]
            empty(Path(temporary))
            host.processes("lazy")["decode-0"].kill()
            wait_until(lambda: host.info("lazy")["restarts"] == 1)
            wait_until(lambda: {worker["status"] for worker in host.info("lazy")["workers"]} == {"ok"}, 120)
            assert host.http.post("/v1/completions", json=body).json()["choices"][0]["text"] == text
            workers = host.info("lazy")["workers"]
    assert sum(worker["transfers_total"] for worker in workers) == 2
    assert not any(worker["transfer_failures_total"] for worker in workers)
