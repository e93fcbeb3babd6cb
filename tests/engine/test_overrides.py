"""The settings that replace a part of a checkpoint, or give defaults for its requests."""

import json
import shutil

import pytest
from transformers import PreTrainedTokenizerFast

from continuo.configs.settings import load_settings
from continuo.engine.checkpoint.fetch import fetch
from continuo.engine.checkpoint.overrides import overridden_config
from support.checkpoints import edit_json, sentencepiece_tokenizer
from support.engines import answers, inline, largest_logprob_error, load_oracle, random_prompt
from support.hub import local_hub
from support.vision import ask, make_vision_checkpoint, picture

GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True, "logprobs": 3}
LINEAR = {"rope_type": "linear", "factor": 4.0}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_hf_overrides_act_as_an_edited_config_and_outlast_an_update(tiny_copy, model_impl):
    edit_json(tiny_copy / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    overrides = {"rope_scaling": LINEAR, "max_position_embeddings": 200}
    with inline(tiny_copy, dtype="float32", hf_overrides=overrides, model_impl=model_impl) as engine:
        assert engine.max_model_len == 200
        results = engine.generate(random_prompt(60), GREEDY)
        engine.update_weights_from_disk(tiny_copy)
        assert answers(engine.generate(random_prompt(60), GREEDY)) == answers(results)
    assert largest_logprob_error(load_oracle(tiny_copy), results[0]) > 0.05
    edit_json(tiny_copy / "config.json", rope_parameters=LINEAR | {"rope_theta": 50.0})
    assert largest_logprob_error(load_oracle(tiny_copy), results[0]) < 1e-3


def test_overrides_reach_a_multimodal_models_language_model(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5, "mrope_section": [1, 2]}
    stored = {"text_config": {"rope_parameters": rope, "hidden_size": 8}, "vision_config": {"depth": 2, "width": 3}}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    overrides = {"rope_parameters": LINEAR, "rope_theta": 7, "vision_config": {"depth": 1}, "architectures": ["A"]}
    assert json.loads(overridden_config(tmp_path, overrides)) == {
        "text_config": {"rope_parameters": rope | LINEAR | {"rope_theta": 7}, "hidden_size": 8},
        "vision_config": {"depth": 1, "width": 3},
        "architectures": ["A"],
    }


def test_another_tokenizer_and_download_folder(tiny_copy, tmp_path, monkeypatch):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=sentencepiece_tokenizer(), eos_token="</s>")
    tokenizer.chat_template = "{{ messages[0].content }} {{ mood }} {{ time }}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tiny_copy / "tokenizer.json").unlink()
    settings = {"tokenizer": "acme/words", "tokenizer_revision": "v2", "download_dir": tmp_path / "downloads"}
    with local_hub(tmp_path / "hub", monkeypatch) as hub:
        hub.publish("acme/weights", tiny_copy)
        hub.publish("acme/words", tmp_path / "tokenizer", "v2", extras=["model.safetensors", "config.json"])
        engine = inline("acme/weights", default_chat_template_kwargs={"mood": "calm", "time": "now"}, **settings)
    with engine:
        assert engine.tokenize("the fox") == tokenizer.encode("the fox")
        assert engine.tokenize(HELLO) == tokenizer.encode("hello calm now")
        assert engine.tokenize(HELLO, chat_template_kwargs={"mood": "glad"}) == tokenizer.encode("hello glad now")
    assert {path.name for path in (tmp_path / "downloads").glob("models--*")} == {
        "models--acme--weights",
        "models--acme--words",
    }
    assert not list((tmp_path / "hub").glob("models--*"))
    assert hub.downloads.count("model.safetensors") == 1


def test_sampling_defaults_from_a_folder_and_from_a_flag(tiny, tmp_path):
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 1}')
    overrides = {"temperature": 0.9, "max_new_tokens": 5}
    with inline(tiny, generation_config=tmp_path, override_generation_config=overrides) as engine:
        assert engine.client.sampling_defaults["temperature"] == 0.9
        by_default, greedy = engine.generate(["the"] * 2, [{"ignore_eos": True}, GREEDY | {"max_tokens": 50}])
    assert by_default.token_ids == greedy.token_ids
    assert len(greedy.token_ids) == 5


def test_an_engines_seed_gives_each_request_a_seed_of_its_own(tiny):
    def run(seed):
        with inline(tiny, seed=seed) as engine:
            return [result.token_ids for result in engine.generate(["the"] * 2, {"max_tokens": 8, "ignore_eos": True})]

    first = run(1)
    assert first[0] != first[1]
    assert run(1) == first
    assert run(2) != first


def test_a_limit_on_images(tmp_path):
    make_vision_checkpoint(tmp_path)
    image = picture(32, 32)
    with inline(tmp_path, limit_mm_per_prompt={"image": 1}) as engine:
        assert len(engine.chat(ask(image), GREEDY)[0].token_ids) == 4
        with pytest.raises(ValueError, match="has 2 images, and the limit is 1"):
            engine.chat(ask(image, image), GREEDY)
    description, _ = fetch(load_settings({"model": tmp_path, "limit_mm_per_prompt": {"image": 0}}))
    assert description.model_config.vision is None


def test_mistakes_name_their_flag(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    cases = [
        ({"tokenizer": tmp_path}, "--tokenizer cannot be used: .* has no tokenizer"),
        ({"generation_config": tmp_path}, "--generation-config cannot be used: .* has no generation_config.json"),
        ({"generation_config": "vlm"}, "must be auto, vllm or a folder"),
        ({"override_generation_config": {"temprature": 1}}, "temprature cannot be set"),
        ({"override_generation_config": {"top_p": 3}}, "in --override-generation-config, top_p must be"),
    ]
    for settings, message in cases:
        with pytest.raises(ValueError, match=message):
            fetch(load_settings({"model": tiny} | settings))
