"""Models from a Hub that is slow, broken or away, and from a cache that has lost files."""

import json
import shutil
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir
from huggingface_hub.errors import EntryNotFoundError

from continuo.configs.model_entry import ModelEntry
from continuo.configs.settings import load_settings
from continuo.engine.checkpoint import hub as hub_module
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.checkpoint.locate import locate
from continuo.engine.checkpoint.selection import adapter_selection, model_selection
from continuo.engine.pinning.pins import Pins
from continuo.engine.pinning.plugins import build_pinned
from continuo.engine.pinning.views import read_pinned
from continuo.engine.plugins.model_sources import PluginSources, locate_pipeline, locate_voice, locate_whisper
from support.checkpoints import edit_json
from support.engines import answers, inline
from support.hub import local_hub
from support.pinning import count_weights_as_large, save_over

REPO = "acme/tiny"
UNUSED = [
    "README.md",
    "pytorch_model.bin",
    "consolidated.safetensors",
    "model.fp16.safetensors",
    "eval_results.json",
    "openvino_config.json",
    "onnx/model.onnx",
    "onnx/config.json",
    "openvino/openvino_model.xml",
    "original/model.safetensors",
    "checkpoint-5/config.json",
    "checkpoint-5/model.safetensors",
]
MODULES = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "_TIMEOUT_WITH_CACHE_S", 0.5)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    with local_hub(tmp_path / "hub", monkeypatch) as hub:
        yield hub


@pytest.fixture
def embedder(tiny_copy):
    pooling = {"word_embedding_dimension": 72, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False}
    return write(tiny_copy, {"modules.json": MODULES, "1_Pooling/config.json": pooling})


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def snapshot(revision=None):
    return locate(REPO, revision, model_selection()).folder


def config_of(model, **settings):
    return fetch(load_settings({"model": model, **settings}))[0].model_config


def test_only_the_files_in_use_are_downloaded_and_they_answer_as_the_folder_does(hub, tiny, tmp_path):
    hub.publish(REPO, tiny, extras=[*UNUSED, "tokenizer.model"])
    params = {"max_tokens": 4, "seed": 1, "logprobs": 1}
    with inline(REPO) as fetched, inline(tiny) as local:
        assert answers(fetched.generate("the", params)) == answers(local.generate("the", params))
        assert fetched.client.content_digests() == local.client.content_digests()
    assert sorted(hub.downloads) == sorted(path.name for path in tiny.iterdir())
    assert not scan_cache_dir(tmp_path / "hub").warnings


@pytest.mark.filterwarnings("ignore:Not enough free disk space")
def test_a_model_that_cannot_fit_is_refused_before_its_download(hub, tiny_copy, monkeypatch):
    hub.publish(REPO, tiny_copy)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(ValueError, match=r"has 0\.00 GiB to download, and only 0\.00 GiB is free in"):
        inline(REPO)
    sizes = {"hidden_size": 12288, "intermediate_size": 2**19, "num_hidden_layers": 256, "dtype": "bfloat16"}
    edit_json(tiny_copy / "config.json", **sizes)
    hub.publish(REPO, tiny_copy)
    with pytest.raises(
        ValueError, match=r"need 921\d\.\d+ GiB, and only [\d.]+ GiB of memory .* int4 they need 2\d{3}\."
    ):
        inline(REPO)
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]


def test_a_draft_needs_no_tokenizer_and_a_refused_model_no_weights(hub, tiny, tiny_copy):
    hub.publish(REPO, tiny)
    config_of(tiny, speculative_config={"model": REPO})
    assert set(hub.downloads) & {"model.safetensors", "tokenizer.json"} == {"model.safetensors"}
    edit_json(tiny_copy / "config.json", architectures=None, model_type="novel")
    hub.publish("acme/novel", tiny_copy)
    with pytest.raises(ValueError, match="novel is not supported"):
        config_of("acme/novel")
    assert hub.downloads.count("model.safetensors") == 1


def test_a_hub_that_does_not_answer_costs_a_timeout(hub, tiny, monkeypatch):
    commit = hub.publish(REPO, tiny)
    snapshot()
    hub.silent = ""
    began = time.monotonic()
    assert snapshot().name == commit
    monkeypatch.setattr(hub_module, "_TIMEOUT_S", 0.2)
    with pytest.raises(ValueError, match=r"not in the cache.*Timeout"):
        locate("acme/other", None, model_selection())
    monkeypatch.setattr(hub_module, "_TIMEOUT_WITH_CACHE_S", 1000)
    assert snapshot(commit).name == commit  # a commit cannot move, so nothing is asked
    assert time.monotonic() - began < 10


@pytest.mark.parametrize("fault", ["silent", "broken"])
def test_a_half_fetched_revision_does_not_hide_a_whole_one(hub, tiny, tiny_copy, fault):
    old = hub.publish(REPO, tiny)
    snapshot()
    save_over(tiny_copy / "model.safetensors")
    new = hub.publish(REPO, tiny_copy)
    hf_hub_download(REPO, "config.json")  # another program, which moves the cache's main
    setattr(hub, fault, "safetensors")
    assert snapshot().name == old
    hub.broken = ""
    hub.silent = "$^"
    assert snapshot().name == old
    hub.broken = "$^"
    assert snapshot().name == new
    hub.broken = ""
    assert snapshot().name == new


def test_another_branch_never_stands_in(hub, tiny):
    hub.publish(REPO, tiny)
    other = hub.publish(REPO, tiny, revision="step-5")
    assert snapshot("step-5").name == other
    with pytest.raises(ValueError, match="RevisionNotFound"):
        snapshot("typo")
    hub.broken = ""
    with pytest.raises(ValueError, match="not in the cache"):
        snapshot()
    assert snapshot("step-5").name == other


@pytest.mark.parametrize("lost", ["modules.json", "1_Pooling/config.json", "model.safetensors"])
def test_a_lost_file_is_fetched_again_or_the_model_is_refused(hub, embedder, lost, monkeypatch):
    hub.publish(REPO, embedder)
    (snapshot() / lost).resolve().unlink()
    if lost == "modules.json":
        (snapshot() / lost).unlink()  # the link, where the others lose what it leads to
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ValueError, match=f"cached copy lacks {lost}"):
            config_of(REPO, runner="pooling")
    assert config_of(REPO, runner="pooling").pooling.methods == ("max",)


def test_what_another_program_cached_serves_only_if_nothing_can_be_missing(hub, embedder, tiny):
    hub.publish(REPO, embedder)
    hub.publish("acme/plain", tiny)
    for repo in (REPO, "acme/plain"):
        for path in tiny.iterdir():
            hf_hub_download(repo, path.name)
    with pytest.raises(EntryNotFoundError):
        hf_hub_download("acme/plain", "modules.json")  # the cache notes that there is none
    hub.broken = ""
    with pytest.raises(ValueError, match=r"has no modules\.json, and the Hub cannot be asked"):
        config_of(REPO, runner="pooling")
    assert config_of("acme/plain", runner="pooling").pooling.methods == ("lasttoken",)


def test_another_programs_part_of_a_newer_revision_does_not_hide_a_whole_one(hub, embedder, tiny):
    old = hub.publish(REPO, embedder)
    snapshot()
    hub.publish(REPO, embedder)
    for path in tiny.iterdir():
        hf_hub_download(REPO, path.name)
    hub.broken = ""
    assert snapshot().name == old


def test_a_worker_on_another_machine_fetches_the_same_commit(hub, tiny, tiny_copy, tmp_path, monkeypatch):
    count_weights_as_large(monkeypatch)
    hub.publish(REPO, tiny)
    found = locate(REPO, None, model_selection())
    pins = Pins()
    pinned = pins.pin(found.folder, found.names, repo=found.repo)
    pins.close()
    shutil.rmtree(tmp_path / "hub")
    save_over(tiny_copy / "model.safetensors")
    hub.publish(REPO, tiny_copy)
    loaded = read_pinned(lambda view: (view.add(pinned) / "model.safetensors").read_bytes())
    assert loaded == (tiny / "model.safetensors").read_bytes()


INDEX = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
PIPELINE = {"_class_name": "X", "unet": ["a", "B"], "text_encoder": ["a", "B"], "tokenizer": ["a", "B"]}
VOICE = "en/en_US/amy/low/en_US-amy-low.onnx"


@pytest.mark.parametrize(
    ("repo", "find", "used", "unused"),
    [
        (
            REPO,
            lambda: locate(REPO, None, model_selection(with_tokenizer=False)),
            {
                "config.json": {},
                "model.safetensors.index.json": INDEX,
                "modules.json": [{"path": "dense"}],
                **dict.fromkeys(["dense/config.json", "dense/model.safetensors", *INDEX["weight_map"].values()]),
            },
            ["model-3.safetensors", "dense/pytorch_model.bin"],
        ),
        (
            REPO,
            lambda: locate(REPO, None, adapter_selection()),
            dict.fromkeys(["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]),
            ["training_args.bin", "checkpoint-5/adapter_model.safetensors"],
        ),
        (
            REPO,
            lambda: locate_whisper(REPO).found,
            {"config.json": {"model_type": "whisper"}, "normalizer.json": 0, "model.safetensors": 0},
            ["flax_model.msgpack"],
        ),
        (
            REPO,
            lambda: locate_pipeline(REPO).found,
            {
                "model_index.json": PIPELINE | {"safety_checker": [None, None]},
                **dict.fromkeys(["unet/config.json", "unet/diffusion_pytorch_model.safetensors"]),
                **dict.fromkeys(["text_encoder/config.json", "text_encoder/model.safetensors", "tokenizer/merges.txt"]),
            },
            ["v1-5.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "safety_checker/config.json"],
        ),
        (
            "rhasspy/piper-voices",
            lambda: locate_voice("en_US-amy-low").found,
            dict.fromkeys([VOICE, f"{VOICE}.json"]),
            [VOICE.replace("low", "high"), "voices.json"],
        ),
    ],
    ids=["shards and modules", "adapter", "whisper", "diffusion", "piper"],
)
def test_each_kind_of_model_downloads_what_it_reads_and_then_starts_offline(hub, tmp_path, repo, find, used, unused):
    files = {name: name if content is None else content for name, content in used.items()}
    hub.publish(repo, write(tmp_path / "repo", files), extras=[*UNUSED, *unused])
    online = find()
    assert sorted(online.names) == sorted(used)
    assert set(hub.downloads) <= set(used)
    hub.broken = ""
    assert find()[:2] == online[:2]
    (online.folder / online.names[-1]).unlink()
    with pytest.raises(ValueError, match="cached copy lacks"):
        find()


@pytest.mark.parametrize("named", [{"plugin": "piper"}, {"plugin_class": "continuo.engine.plugins.piper:Piper"}])
def test_a_plugin_stays_at_the_commit_that_it_first_loaded(hub, tmp_path, monkeypatch, named):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    hub.publish("rhasspy/piper-voices", write(tmp_path / "repo", {VOICE: "old", f"{VOICE}.json": {}}))
    sources = PluginSources(ModelEntry(name="amy", category="tts", parameters={"voice": "en_US-amy-low"}, **named))
    assert sources.pin("", may_download=False) == {}
    assert hub.downloads == []
    pinned = sources.pin("")
    hub.publish("rhasspy/piper-voices", write(tmp_path / "repo", {VOICE: "new"}))
    shutil.rmtree(tmp_path / "hub")
    assert build_pinned(pinned, lambda paths: Path(paths["voice"]).read_text()) == '"old"'
