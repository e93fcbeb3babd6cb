"""Every key that transformers has for a config has a fate, and the answer is transformers' whatever its value."""

import copy
import dataclasses
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForImageTextToText, PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from continuo.engine.checkpoint.vision.towers import SIGLIP_KEYS
from continuo.engine.models.families import FAMILIES, WRAPPERS
from continuo.engine.models.families.keys import ROPE_PARAMETERS
from support.checkpoints import edit_json
from support.config_values import YARN, small_sizes, values_for
from support.engines import largest_logprob_error, load_oracle, random_prompt
from support.options import (
    GREEDY,
    PROMPT,
    SIZES,
    error_against,
    parameter_names,
    saved,
    small_engine,
    small_model,
)

TABLES = {name: entry.keys for name, entry in (FAMILIES | WRAPPERS).items()}
TABLES |= dict.fromkeys(["idefics3_vision", "smolvlm_vision"], SIGLIP_KEYS)
TESTED_APART = {
    *SIZES,
    *(
        "n_positions",
        "n_embd",
        "n_layer",
        "n_head",
        "dim",
        "n_layers",
        "n_heads",
        "num_experts",
    ),  # other names of sizes
    *("transformers_version", "architectures", "dtype"),  # each save writes these
    "return_dict",  # it changes the type of the oracle's output
    *("add_cross_attention", "time_step_limit", "use_bidirectional_attention"),
    "mamba_d_head",  # it follows from the other sizes
}


def declared(model_type):
    return {field.name for field in dataclasses.fields(CONFIG_MAPPING[model_type])}


def read_by_the_model(model_type):
    module = CONFIG_MAPPING[model_type].__module__.replace("configuration_", "modeling_")
    source = Path(importlib.util.find_spec(module).origin).read_text()
    return set(re.findall(r'(?:\bconfig\.|attr\((?:self\.)?config, ")(\w+)', source))


@pytest.mark.parametrize("model_type", TABLES)
def test_every_key_of_transformers_has_a_fate(model_type):
    assert declared(model_type) - set(TABLES[model_type]) == set()
    # One file holds a wrapper's classes and those of its parts.
    package = CONFIG_MAPPING[model_type].__module__
    known = {key for name, table in TABLES.items() if CONFIG_MAPPING[name].__module__ == package for key in table}
    parts = (name for name in CONFIG_MAPPING_NAMES if name.startswith(model_type.removesuffix("_text")))
    known |= {key for name in parts if name.endswith(("_vision", "_audio")) for key in declared(name)}
    known |= {"num_attention_heads", "num_hidden_layers", "head_dim"}  # other names of those parts' sizes
    assert read_by_the_model(model_type) - known - {"get_text_config", "vocab_size"} == set()


def test_every_rope_parameter_and_type_has_a_fate(tmp_path):
    assert set(RopeParameters.__annotations__) <= set(ROPE_PARAMETERS)
    folder = saved(tmp_path)
    for kind in set(ROPE_INIT_FUNCTIONS) - {"linear", "dynamic", "llama3", "yarn", "longrope", "proportional"}:
        edit_json(folder / "config.json", rope_parameters={"rope_type": kind, "rope_theta": 50.0})
        with pytest.raises(ValueError, match=f"'{kind}' is not supported"):
            small_engine(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_key_is_tried(family):
    refused = {name for name, fate in TABLES[family].items() if fate.kind == "refused"}
    assert declared(family) - set(small_sizes(family) | values_for(family)) - TESTED_APART - refused == set()


def assert_equals_transformers(folder, family, values):
    values = copy.deepcopy(small_sizes(family) | values)
    values = {name: value for name, value in values.items() if value is not None or name in declared(family)}
    aliases = {"head_dim", *CONFIG_MAPPING[family].attribute_map.values()}
    model_values = {
        name: value for name, value in values.items() if name in declared(family) | aliases | set(small_sizes(family))
    }
    is_encoder = FAMILIES[family].is_encoder
    model = small_model(family, AutoModel, **model_values) if is_encoder else small_model(family, **model_values)
    model.save_pretrained(folder)
    edit_json(folder / "config.json", **{name: value for name, value in values.items() if name not in model_values})
    with small_engine(folder) as engine, torch.no_grad():
        assert engine.client.model_config.family == family
        if is_encoder:
            expected = AutoModel.from_pretrained(folder)(torch.tensor([PROMPT]))[0][0].mean(0)
            assert torch.allclose(
                torch.tensor(engine.embed([PROMPT])[0].embedding), expected / expected.norm(), atol=1e-4
            )
        else:
            oracle = load_oracle(folder)
            oracle.config.use_cache = oracle.config.output_router_logits = False
            assert largest_logprob_error(oracle, engine.generate(PROMPT, GREEDY)[0]) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_all_keys_at_once_with_those_of_other_families(tmp_path, family):
    assert_equals_transformers(tmp_path, family, values_for(family))


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_alone(tmp_path, family):
    values = values_for(family)
    for name in declared(family) & set(values):
        window = {"sliding_window": 7, "use_sliding_window": True} if name == "layer_types" else {}
        assert_equals_transformers(tmp_path / name, family, {name: values[name]} | window)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("granitemoehybrid", small_sizes("granitemoehybrid") | {"time_step_limit": [0.0, 1e9]}),
        ("llama", {"rope_parameters": YARN | {"a_newer_parameter": 2}}),
    ],
)
def test_what_the_fast_path_cannot_honour_takes_the_slower_one(tmp_path, caplog, model_type, config):
    folder = saved(tmp_path, model_type, **config)
    assert error_against(load_oracle(folder), folder) < 1e-3
    assert "the slower path" in caplog.text


def test_a_key_that_a_newer_transformers_declares_is_not_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.delitem(FAMILIES["llama"].keys, "mlp_bias")
    monkeypatch.setenv("CONTINUO_CACHE", str(tmp_path / "cache"))
    for has_bias in (False, True):
        folder = saved(tmp_path / str(has_bias), mlp_bias=has_bias)
        assert error_against(load_oracle(folder), folder) < 1e-3
        assert ("the slower path" in caplog.text) == has_bias


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"is_encoder_decoder": True}),
        ("llama", {"transformers_weights": "other.safetensors"}),
        ("gemma2", {"use_bidirectional_attention": True}),
        ("bert", {"position_embedding_type": "alibi"}),
        ("bert", {"is_decoder": True}),
        ("bert", {"is_causal": True}),
    ],
)
def test_what_neither_path_can_honour_is_refused_by_name(tmp_path, model_type, changes):
    architectures = ["BertModel"] if model_type == "bert" else None
    AutoConfig.for_model(model_type, architectures=architectures).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ValueError, match=f"{next(iter(changes))} is not supported"):
        small_engine(tmp_path, load_format="dummy")


def test_layers_with_configs_of_their_own_are_not_passed_over(tmp_path):
    folder = saved(tmp_path)
    edit_json(folder / "config.json", per_layer_config={"1": {"rms_norm_eps": 0.5}})
    with pytest.raises(ValueError, match="per_layer_config"):
        small_engine(folder)


def test_cross_attention_changes_nothing_without_an_encoder(tmp_path):
    folder = saved(tmp_path, "gpt2", add_cross_attention=True)
    assert error_against(load_oracle(folder), folder) < 1e-3


def test_a_wrapper_does_not_cap_its_text_models_logits(tmp_path):
    text = small_model("gemma3_text", final_logit_softcapping=1.0).config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, initializer_range=0.15)
    oracle = AutoModelForImageTextToText.from_config(config).eval()
    oracle.save_pretrained(tmp_path)
    assert error_against(oracle, tmp_path) < 1e-3


@pytest.mark.parametrize(
    ("rope", "model_impl"),
    [
        (YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False, "mscale": 2.0, "mscale_all_dim": 1.0}, "auto"),
        (YARN | {"attention_factor": 1.3}, "transformers"),
        ({"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}, "auto"),
    ],
)
def test_scaled_rope_reaches_factor_times_the_original_length(tmp_path, rope, model_impl):
    folder = saved(tmp_path, "qwen2", rope_parameters=dict(rope))
    with small_engine(folder, max_model_len=256, model_impl=model_impl) as engine:
        (result,) = engine.generate(random_prompt(254, vocab_size=90), GREEDY)
    assert largest_logprob_error(load_oracle(folder), result) < 1e-3
    with pytest.raises(ValueError, match="at most 256 tokens"):
        small_engine(folder, max_model_len=257, model_impl=model_impl)


SAVE_OPTIONS = [{"max_shard_size": "40KB"}, {"save_original_format": False}, {"variant": "fp32"}]
WRITE_NO_OTHER_FILES = {
    *("save_directory", "is_main_process", "push_to_hub", "token"),
    "state_dict",  # the tensors' own tests cover other sets of them
    "save_peft_format",  # in the adapters' tests
    "distributed_checkpoint",  # only for a model that is sharded over processes
}


def test_every_option_of_save_pretrained_is_tried():
    tried = {name for options in SAVE_OPTIONS for name in options}
    assert parameter_names(PreTrainedModel.save_pretrained) - tried - WRITE_NO_OTHER_FILES == set()


@pytest.mark.parametrize("options", SAVE_OPTIONS, ids=str)
def test_an_option_of_save_pretrained(tmp_path, options):
    model = small_model("mixtral")
    model.save_pretrained(tmp_path, **options)
    assert error_against(model, tmp_path) < 1e-3
