"""Each tensor in a checkpoint is used, known to be harmless, or refused; and none is kept mapped."""

import json

import pytest
import torch
from safetensors.torch import load_file

from continuo.engine.weights.names import plain_name
from support.engines import answers, largest_logprob_error, load_oracle
from support.options import GREEDY, PROMPT, edit_tensors, error_against, saved, small_engine, small_model

on_both_paths = pytest.mark.parametrize("model_impl", ["auto", "transformers"])
NORM = "model.layers.0.input_layernorm.weight"


@on_both_paths
def test_the_index_decides_between_two_copies(tmp_path, model_impl):
    model = small_model()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    index = tmp_path / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    for shard in set(places.values()) - {places[NORM]}:
        edit_tensors(tmp_path / shard, {NORM: torch.zeros(64)})
    assert error_against(model, tmp_path, model_impl=model_impl) < 1e-3
    index.unlink()
    with pytest.raises(ValueError, match=f"{NORM} is in both"):
        small_engine(tmp_path, model_impl=model_impl)


def test_a_stale_copy_does_not_stand_in_for_a_lost_one(tmp_path):
    small_model().save_pretrained(tmp_path, max_shard_size="100KB")
    places = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    edit_tensors(tmp_path / places[NORM], {NORM: None})
    edit_tensors(tmp_path / max(set(places.values()) - {places[NORM]}), {NORM: torch.zeros(64)})
    with pytest.raises(ValueError, match=f"gives the weight {NORM} to {places[NORM]}"):
        small_engine(tmp_path)


@on_both_paths
def test_a_tensor_with_no_place_is_harmless_or_refused(tmp_path, model_impl):
    weights = saved(tmp_path) / "model.safetensors"
    harmless = [
        "v_head.summary.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.2.eh_proj.weight",
    ]
    edit_tensors(weights, {name: torch.ones(8) for name in harmless})
    assert error_against(load_oracle(tmp_path), tmp_path, model_impl=model_impl) < 1e-3
    for name in ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.mlp.up_proj.weight_scale", "linear.weight"]:
        edit_tensors(weights, {name: torch.ones(64)})
        with pytest.raises(ValueError, match=f"has no place for, such as {name}"):
            small_engine(tmp_path, model_impl=model_impl)
        edit_tensors(weights, {name: None})


@pytest.mark.parametrize("name", [NORM, "model.layers.0.block_sparse_moe.experts.1.w2.weight"])
def test_the_slower_path_makes_up_no_missing_weight(tmp_path, name):
    edit_tensors(saved(tmp_path, "mixtral") / "model.safetensors", {name: None})
    with pytest.raises(ValueError, match=r"is missing|cannot load the weights"):
        small_engine(tmp_path, model_impl="transformers")


def test_an_update_from_disk_gives_tensors_the_same_fates(tmp_path):
    edit_tensors(saved(tmp_path / "next") / "model.safetensors", {"model.layers.1.mlp.up_proj.bias": torch.ones(64)})
    with small_engine(saved(tmp_path / "first")) as engine, pytest.raises(ValueError, match=r"up_proj\.bias"):
        engine.update_weights_from_disk(str(tmp_path / "next"))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("gpt2", {}), ("gpt2", {"kernels": "reference"}), ("gpt2", {"model_impl": "transformers"}), ("olmoe", {})],
    ids=str,
)
def test_saving_over_a_checkpoint_changes_no_answer(tmp_path, model_type, settings):
    weights = saved(tmp_path, model_type) / "model.safetensors"
    with small_engine(tmp_path, enable_prefix_caching=False, **settings) as engine:
        before = answers(engine.generate(PROMPT, GREEDY))
        with weights.open("r+b") as file:
            file.write(bytes(weights.stat().st_size))
        assert answers(engine.generate(PROMPT, GREEDY)) == before


@on_both_paths
def test_an_update_takes_the_names_of_a_wrapped_model(tmp_path, model_impl):
    folder = saved(tmp_path)
    trained = small_model(initializer_range=0.1)
    tensors = {f"_orig_mod.{name}": tensor for name, tensor in trained.state_dict().items()}
    with small_engine(folder, model_impl=model_impl) as engine:
        engine.update_weights(tensors)
        assert largest_logprob_error(trained, engine.generate(PROMPT, GREEDY)[0]) < 1e-3
        engine.update_weights(
            {f"module.{name}": value for name, value in load_file(folder / "model.safetensors").items()}
        )
        assert largest_logprob_error(load_oracle(folder), engine.generate(PROMPT, GREEDY)[0]) < 1e-3


def test_the_names_that_torchs_wrappers_give():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp._common_utils import FSDP_PREFIX

    model = small_model()
    plain = [plain_name(name) for name, _ in model.named_parameters()]
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    wrapped = [name for name, _ in torch.nn.DataParallel(model).named_parameters()]
    sharded = [FSDP_PREFIX + name.replace("layers.1.", f"layers.1._orig_mod.{FSDP_PREFIX}") for name in wrapped]
    assert list(map(plain_name, wrapped)) == list(map(plain_name, sharded)) == plain
