"""A server of several models: loading them, their health, and the queue that they share."""

import contextlib
import json
import shutil

import httpx
import pytest

from continuo.configs.errors import QueueFullError
from continuo.configs.hosting import Hosting
from continuo.configs.model_entry import ModelEntry
from continuo.entrypoints.hosting import load_retries
from continuo.entrypoints.hosting.catalog import Catalog
from support.engines import wait_until
from support.servers import ServerProcess, StubModel, serving, stub_catalog

FIRST = ModelEntry(name="first", category="llm")
SECOND = ModelEntry(name="second", category="llm")


def model_class_with(problems, attempts):
    """Returns a model class whose load fails while `problems` has its name, and which adds itself to `attempts`."""

    class Fragile(StubModel):
        is_closed = False

        def _start(self):
            attempts.append(self)
            if self.name in problems:
                raise ValueError(problems[self.name])

        def close(self):
            self.is_closed = True

    return Fragile


def health(url):
    reply = httpx.get(f"{url}/health")
    return reply.status_code, reply.json()["status"]


@pytest.mark.parametrize(("broken", "expected"), [("first", (503, "failed")), ("second", (200, "degraded"))])
def test_a_server_is_ready_only_if_its_default_model_is(broken, expected):
    with serving(stub_catalog(model_class_with({broken: "no files"}, []), [FIRST, SECOND])) as url:
        assert health(url) == expected


def test_a_model_that_failed_to_load_is_tried_again(monkeypatch):
    monkeypatch.setattr(load_retries, "restart_delay", lambda _: 0.0005)
    problems = {"first": "the Hub is out of reach"}
    attempts = []
    catalog = stub_catalog(model_class_with(problems, attempts), [FIRST, SECOND], max_restarts=10_000)
    with serving(catalog) as url:
        problems["first"] = "the disk is full"
        wait_until(lambda: httpx.get(f"{url}/server_info").json()["error"] == "the disk is full")
        assert health(url) == (503, "failed")
        problems.clear()
        wait_until(lambda: health(url) == (200, "ok"))
        wait_until(lambda: [model.name for model in attempts if not model.is_closed] == ["second", "first"])


def test_an_engine_serves_once_its_folder_has_appeared(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(load_retries, "restart_delay", lambda _: 0.002)
    folder = tmp_path / "late"
    late = ModelEntry(name="late", category="llm", parameters={"model": str(folder)})
    idle = ModelEntry(name="idle", category="llm", parameters={"model": str(tiny)}, lazy=True)
    hosting = Hosting.of_entries([late, idle], {"orchestrator": "inline", "max_restarts": 10_000})
    with contextlib.closing(Catalog(hosting)) as catalog, serving(catalog) as url:
        body = {"prompt": "the", "max_tokens": 2}
        assert httpx.post(f"{url}/v1/completions", json=body, timeout=60).status_code == 503
        shutil.copytree(tiny, tmp_path / "copy").rename(folder)
        wait_until(lambda: health(url) == (200, "ok"), 60)
        assert httpx.post(f"{url}/v1/completions", json=body, timeout=60).json()["model"] == "late"


def test_attempts_back_off_and_end_at_the_restart_limit(monkeypatch, caplog):
    asked = []
    monkeypatch.setattr(load_retries, "restart_delay", lambda failures: asked.append(failures) or 0)
    attempts = []
    with serving(stub_catalog(model_class_with({"second": "no files"}, attempts), [FIRST, SECOND], max_restarts=3)):
        wait_until(lambda: "attempt 3 of 3" in caplog.text)
    assert asked == [1, 2, 3]
    assert [model.name for model in attempts] == ["first"] + ["second"] * 4


def test_a_model_that_failed_after_it_loaded_is_not_loaded_anew():
    (model,) = stub_catalog().models
    assert model.status == "ok"
    model._start_failure = "it ran out of restarts"
    assert model.status == "failed"
    assert not model.has_failed_to_load


def test_three_engines_load_at_once_with_an_empty_cache(tiny, tmp_path, monkeypatch):
    """It needs a new process, in which no thread has imported transformers yet."""
    monkeypatch.setenv("CONTINUO_CACHE", str(tmp_path / "cache"))
    engines = [{"name": name, "parameters": {"model": str(tiny)}} for name in "abc"]
    config = tmp_path / "models.yaml"
    config.write_text(json.dumps({"orchestrator": "inline", "max-restarts": 0, "models": {"llm": engines}}))
    with ServerProcess("--config", config, "--port", 0) as server:
        statuses = httpx.get(f"{server.wait_for_url()}/health").json()["models"]
        assert statuses == dict.fromkeys("abc", "ok"), server.log


def test_the_queues_limit_follows_the_workers():
    class Resizable(StubModel):
        sequence_capacity = 2

    catalog = stub_catalog(Resizable, max_queued_requests=1)
    admit = catalog.admission.admit
    with admit(3):
        with pytest.raises(QueueFullError), admit(1):
            pass
        Resizable.sequence_capacity = 4
        with admit(2):
            assert catalog.admission.open_sequences == 5
        Resizable.sequence_capacity = 2
        with pytest.raises(QueueFullError), admit(1):
            pass
