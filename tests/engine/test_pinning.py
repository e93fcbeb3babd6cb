"""An engine answers with the files that it started with, whatever then happens to them."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
import torch
import xxhash
from msgspec.structs import replace

from continuo import Engine
from continuo.engine.pinning import digests, pins
from continuo.engine.pinning.views import read_pinned
from continuo.engine.worker.builder import WorkerBuilder
from support.checkpoints import make_adapter
from support.engines import answers, children, inline, load_oracle, random_prompt
from support.pinning import count_weights_as_large, empty, save_over, write_into

PARAMS = {"max_tokens": 6, "seed": 1, "logprobs": 1, "ignore_eos": True}
NORM = "model.norm.weight"
WEIGHTS = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
LOST = "have changed since they were loaded"


@pytest.fixture
def large(monkeypatch):
    count_weights_as_large(monkeypatch)


@pytest.fixture
def adapter(tiny, tmp_path):
    return make_adapter(tmp_path / "adapter", load_oracle(tiny), target_modules=["v_proj"])


@pytest.fixture
def temporary(monkeypatch):
    """The temporary folder, for this process and its children. Its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("TMPDIR", folder)
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


def outputs(engine, **params):
    return answers(engine.generate(random_prompt(20), PARAMS | params))


def reloaded(engine, **params):
    engine.sleep()
    engine.wake()
    return outputs(engine, **params)


def rewrite(path):
    path.write_bytes(path.read_bytes())


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_large_weights_outlast_a_touch_a_rewrite_a_save_and_their_folder(tiny_copy, model_impl):
    with inline(tiny_copy, model_impl=model_impl) as engine:
        before = outputs(engine)
        for change in (os.utime, rewrite, save_over, lambda path: shutil.rmtree(path.parent)):
            change(tiny_copy / WEIGHTS)
            assert outputs(engine) == reloaded(engine) == before


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_large_weights_that_are_written_into_are_refused_until_they_are_back(tiny, tiny_copy, model_impl):
    with inline(tiny_copy, model_impl=model_impl) as engine:
        engine.update_weights({NORM: torch.ones(72)})  # which leaves the others to be read
        before = outputs(engine)
        write_into(tiny_copy / WEIGHTS)
        assert outputs(engine) == before
        with pytest.raises(ValueError, match=f"{tiny_copy / WEIGHTS} {LOST}"):
            reloaded(engine)
        shutil.copy(tiny / WEIGHTS, tiny_copy / "restored").replace(tiny_copy / WEIGHTS)
        assert reloaded(engine) == before


@pytest.mark.usefixtures("large")
def test_weights_that_change_during_a_load_never_answer(tiny_copy, monkeypatch):
    usual = WorkerBuilder.load
    path = tiny_copy / WEIGHTS
    disturbances = []

    def load(builder, files):
        first, last = disturbances.pop() if disturbances else (os.stat, os.stat)
        first(path)
        models = usual(builder, files)
        last(path)
        return models

    monkeypatch.setattr(WorkerBuilder, "load", load)
    with inline(tiny_copy) as engine:
        before = outputs(engine)
        disturbances.append((write_into, write_into))  # others while it reads, and then the same again
        assert reloaded(engine) == before
        disturbances.append((write_into, os.stat))
        with pytest.raises(ValueError, match=LOST):
            reloaded(engine)


def test_what_is_small_outlasts_anything(tiny, tiny_copy, adapter, tmp_path):
    draft = shutil.copytree(tiny, tmp_path / "draft")
    (template := tmp_path / "template.jinja").write_text("{{ messages[0].content }}!")
    settings = {"lora_modules": {"a": str(adapter)}, "speculative_config": {"model": str(draft)}}
    with inline(tiny_copy, chat_template=str(template), **settings) as engine:
        before = outputs(engine, lora="a")
        for path in (adapter / ADAPTER, tiny_copy / WEIGHTS):
            write_into(path)
        for path in (*draft.iterdir(), *tiny_copy.glob("*.json"), adapter / "adapter_config.json"):
            path.write_text("junk")
        template.unlink()
        assert reloaded(engine, lora="a") == before
        engine.update_weights({NORM: load_oracle(tiny).model.norm.weight})
        assert outputs(engine, lora="a") == before
        engine.update_weights_from_disk(tiny)
        assert outputs(engine, lora="a") == before


def test_an_update_is_refused_while_a_large_draft_is_lost(tiny, tiny_copy, large):
    with inline(tiny, speculative_config={"model": str(tiny_copy)}) as engine:
        before = outputs(engine)
        write_into(tiny_copy / WEIGHTS)
        with pytest.raises(ValueError, match=f"{LOST}.*nothing was changed"):
            engine.update_weights({NORM: torch.ones(72)})
        assert outputs(engine) == before


def test_an_update_cannot_bring_another_adapter_in_its_folder(tiny, tiny_copy, adapter):
    shutil.copytree(adapter, tiny_copy, dirs_exist_ok=True)
    with inline(tiny) as engine, pytest.raises(ValueError, match="do not hold the same adapter"):
        engine.update_weights_from_disk(tiny_copy)


def test_a_new_worker_goes_on_in_mid_stream_when_every_folder_is_gone(tiny_copy, adapter, temporary, monkeypatch):
    count_weights_as_large(monkeypatch)
    (working := adapter.with_name("working")).mkdir()
    monkeypatch.chdir(working)
    params = {"max_tokens": 200, "seed": 1, "ignore_eos": True, "lora": "a", "n": 8}
    with Engine("../model", lora_modules={"a": "../adapter"}, max_num_seqs=1) as engine:
        engine.update_weights({NORM: torch.full((72,), 2.0)})
        (expected,) = engine.generate("the", params)
        worker = children(engine)["worker"]
        write_into(adapter / ADAPTER)
        os.utime(tiny_copy / WEIGHTS)
        save_over(tiny_copy / WEIGHTS)
        working.rmdir()
        stream = engine.stream("the", params)
        deltas = [next(stream)]
        empty(temporary)
        worker.kill()
        deltas += stream
        engine.update_weights({"model.layers.0.input_layernorm.weight": torch.ones(72)})
        assert engine.client.restarts == 1
    texts = ["".join(delta.text for delta in deltas if delta.index == index) for index in range(8)]
    assert texts == [output.text for output in expected.outputs]
    assert not list(temporary.glob("continuo-*"))


def test_a_copy_has_no_name_for_a_cleaner_to_take(tiny_copy, temporary, monkeypatch):
    monkeypatch.setattr(pins, "IN_MEMORY_BYTES", 0)
    holder = pins.Pins()
    content = (tiny_copy / WEIGHTS).read_bytes()
    pinned = holder.pin(tiny_copy, [WEIGHTS])
    write_into(tiny_copy / WEIGHTS)
    cleanings = [temporary]

    def load(view):
        folder = view.add(pinned)
        if cleanings:
            empty(cleanings.pop())
        return [path.read_bytes() for path in folder.glob("*")]

    assert read_pinned(load) == [content]
    holder.close()
    assert not list(temporary.iterdir())


@pytest.mark.usefixtures("large")
def test_a_worker_on_another_machine_checks_its_own_copy(tiny, tiny_copy):
    holder = pins.Pins()
    pinned = holder.pin(tiny, [WEIGHTS])
    holder.close()
    elsewhere = replace(pinned, origin=os.fsencode(tiny_copy))
    assert read_pinned(lambda view: (view.add(elsewhere) / WEIGHTS).read_bytes()) == (tiny / WEIGHTS).read_bytes()
    write_into(tiny_copy / WEIGHTS)
    with pytest.raises(ValueError, match=LOST):
        read_pinned(lambda view: view.add(elsewhere))


@pytest.mark.usefixtures("large")
def test_an_engine_lets_go_of_what_it_no_longer_needs(tiny, tmp_path):
    def held():
        paths = [file.path for file in psutil.Process().open_files()]
        return sum(path.startswith((str(tiny), str(tmp_path))) for path in paths)

    before = held()
    with inline(tiny, staging_dir=tmp_path) as engine:
        for value in range(1, 4):
            engine.update_weights({NORM: torch.full((72,), float(value))})
        assert held() == before + 2
    assert held() == before


def test_digests_follow_contents_alone(tiny, tiny_copy, adapter):
    def digests_of(model):
        with inline(model, lora_modules={"a": str(adapter)}) as engine:
            return engine.client.content_digests()

    (tiny_copy / "results.json").write_text("{}")
    first = digests_of(tiny)
    assert digests_of(tiny_copy) == first
    write_into(tiny_copy / WEIGHTS)
    write_into(adapter / ADAPTER)
    (tiny_copy / "chat_template.jinja").write_text("{{ messages }}")
    assert [name for name, digest in digests_of(tiny_copy).items() if digest != first[name]] == list(first)


def test_a_digest_is_the_hash_of_its_spans_hashes(tmp_path):
    """Batch files store digests, so this must hold in every version."""
    span = bytes(32 << 20)
    (path := tmp_path / "file").write_bytes(span + b"end")
    expected = xxhash.xxh3_128_digest(xxhash.xxh3_128_digest(span) + xxhash.xxh3_128_digest(b"end"))
    with path.open("rb") as file:
        assert digests.digest_of_file(file.fileno()) == digests.digest_of_bytes(span + b"end") == expected
