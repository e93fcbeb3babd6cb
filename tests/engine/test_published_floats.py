"""FP8, MXFP4 and NVFP4 checkpoints of transformers and ModelOpt: each matrix, whole models, and what is refused."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from continuo.engine.checkpoint.quantization import stored_quantization
from continuo.engine.weights.quantized import QuantizedWeights
from continuo.kernels.quantize import as_floats
from support.checkpoints import edit_json
from support.engines import load_oracle
from support.families import CONFIGS
from support.options import edit_tensors, error_against, saved, small_engine
from support.published import (
    BLOCKS,
    E4M3,
    EXPERTS,
    FORMATS,
    LINEARS,
    STATIC,
    Format,
    by_block,
    by_channel,
    by_tensor,
    fp8,
    layouts_in,
    modelopt,
    nvfp4,
    publish,
    stacked,
    watch_packing,
    with_extras,
)

MODULE = "model.layers.0.mlp.up_proj"
WEIGHT = f"{MODULE}.weight"
STACK = "model.layers.0.mlp.experts.gate_up_proj"
SHAPE = (200, 160)  # blocks of 128 divide neither side
EXACT = 1e-4
ROUNDED_ACTIVATIONS = 0.06


def weights_of(folder, config, tensors, dtype=torch.float32):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return QuantizedWeights(folder, dtype, stored_quantization(config), None)


@pytest.mark.parametrize("form", [name for name in FORMATS if name != "mxfp4"])
def test_a_matrix_is_what_its_library_dequantises(tmp_path, form):
    config, write, layout, _ = FORMATS[form]
    stored, meant = write(WEIGHT, torch.randn(SHAPE) * 0.05)
    rows = torch.tensor([199, 3, 128])
    with weights_of(tmp_path, config, stored) as weights:
        matrix = weights.read_matrix(MODULE, *SHAPE)
        assert torch.equal(as_floats(matrix), meant)
        assert torch.equal(as_floats(weights.read_matrix(MODULE, *SHAPE, rows)), meant[rows])
        assert not weights.unread
        assert (matrix.layout.name if layout else matrix.dtype) == (layout or torch.float32)
        assert weights.is_compressed(MODULE) == bool(layout)  # or the loader would round the floats
    with weights_of(tmp_path, config, stored) as weights:
        assert torch.equal(weights.stored_tensors()[WEIGHT], meant)
    if not layout:
        with weights_of(tmp_path, config, stored, dtype=None) as weights:
            assert torch.equal(weights.read_matrix(MODULE, *SHAPE), meant.half())


@pytest.mark.parametrize("leaf", ["scale", "qscale_weight"])
def test_other_names_for_a_scale(tmp_path, leaf):
    stored, meant = by_block(WEIGHT, torch.randn(SHAPE))
    with weights_of(
        tmp_path, BLOCKS, {WEIGHT: stored[WEIGHT], f"{MODULE}.{leaf}": stored[f"{WEIGHT}_scale_inv"]}
    ) as weights:
        assert torch.equal(weights.read_matrix(MODULE, *SHAPE).restored(), meant)


by_tensor_in_stack = partial(fp8, ending="_scale_inv")
STACKS = {
    "fp8": (BLOCKS, stacked(by_block), False),
    "fp8, gate and up apart": (BLOCKS, stacked(by_block, halves=True), False),
    "fp8 by tensor": (STATIC, with_extras(stacked(by_tensor_in_stack), activation_scale=[1.0] * 3), False),
    "fp8 by tensor, gate and up apart": (STATIC, stacked(by_tensor_in_stack, halves=True), False),
    "fp8, transposed": (BLOCKS, stacked(by_block, is_transposed=True), True),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, stacked(by_channel, is_transposed=True, keeps_channels=True), True),
    "modelopt fp8": (modelopt("FP8"), stacked(partial(by_tensor, ending="_weight_scale"), is_transposed=True), True),
    "modelopt fp8 by channel": (
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        stacked(partial(by_channel, ending="_weight_scale", shaped=torch.flatten), is_transposed=True),
        True,
    ),
    "nvfp4": (*FORMATS["nvfp4"][:2], False),
    "nvfp4, transposed": (modelopt("NVFP4"), stacked(nvfp4, is_transposed=True), True),
    "fp4 experts": (*FORMATS["fp4 experts"][:2], False),
}


@pytest.mark.parametrize("form", STACKS)
@pytest.mark.parametrize("name", [STACK, STACK.replace("gate_up", "down")])
def test_a_stack_is_what_its_library_dequantises(tmp_path, form, name):
    config, write, is_transposed = STACKS[form]
    shape = (3, 320, 288)
    experts = torch.randn(shape)
    stored, meant = write(name, experts.mT if is_transposed else experts)
    with weights_of(tmp_path, config, stored) as weights:
        weights.transposes_stacks = is_transposed
        restored = torch.stack([expert.restored() for expert in weights.read_quantized_stack(name, *shape)])
        assert torch.equal(restored, meant.mT if is_transposed else meant)
        assert not weights.unread
    with weights_of(tmp_path, config, stored) as weights:  # the slower path does not say which way they lie
        assert torch.equal(weights.stored_tensors()[name], meant)


def mixed(name, weight):
    """Even the parts of one fused matrix differ."""
    return (by_tensor if "q_proj" in name or "up_proj" in name else nvfp4)(name, weight)


SIZES = {"hidden_size": 160, "intermediate_size": 96, "head_dim": 32, "initializer_range": 0.05}
EVERY_EXPERT = {"num_local_experts": 3, "num_experts_per_tok": 3}  # since rounding can change a close choice
QWEN_MOE = {"num_experts": 3, "num_experts_per_tok": 3}
LATENT = CONFIGS["deepseek_v3"] | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}
LATENT |= {"head_dim": LATENT["qk_rope_head_dim"]}
GEMMA4 = CONFIGS["gemma4_text"] | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 96}
GEMMA4 |= {"top_k_experts": 5, "moe_intermediate_size": 32}
NEMOTRON = CONFIGS["nemotron_h"] | {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 6, "mamba_head_dim": 16}
NEMOTRON |= {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32, "num_hidden_layers": 4}
TABLES = f"{LINEARS}|embed_tokens|lm_head"
MIXED = {"lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16}, MODULE: {"quant_algo": "FP8"}}
MODELS = {
    "mistral": ("ministral3", {}, FORMATS["mistral"], {"fp8"}),
    "widened": ("llama", {}, FORMATS["fp8, e5m2"], set()),
    "fused parts": ("phi3", {}, FORMATS["modelopt mxfp8"], {"fp8_32"}),
    "mixed, with tables": (
        "llama",
        {},
        Format(modelopt("MIXED_PRECISION", quantized_layers=MIXED), mixed, None, TABLES),
        {"fp8", "nvfp4"},
    ),
    "experts apart": ("mixtral", EVERY_EXPERT, FORMATS["nvfp4"], {"nvfp4"}),
    "experts stacked": ("granitemoe", EVERY_EXPERT, FORMATS["fp8"], {"fp8"}),
    "latent attention": ("deepseek_v3", LATENT, FORMATS["fp8"], {"fp8"}),
    "gpt-oss": ("gpt_oss", EVERY_EXPERT | {"intermediate_size": 160}, FORMATS["mxfp4"], {"mxfp4"}),
    "gpt-oss in FP8": (
        "gpt_oss",
        EVERY_EXPERT | {"intermediate_size": 160},
        Format(BLOCKS, stacked(by_block, is_transposed=True), None, EXPERTS),
        {"fp8"},
    ),
    "per-layer tables": ("gemma4_text", GEMMA4, FORMATS["nvfp4"]._replace(targets=TABLES), {"nvfp4"}),
    "state layers": ("nemotron_h", NEMOTRON, FORMATS["nvfp4"], {"nvfp4"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_transformers(tmp_path, monkeypatch, name):
    family, config, form, layouts = MODELS[name]
    plain = saved(tmp_path / "model", family, **SIZES | config)
    published = publish(plain, form)
    oracle = load_oracle(plain)
    assert error_against(oracle, published, kernels="reference") < EXACT
    packed = watch_packing(monkeypatch)
    assert error_against(oracle, published) < ROUNDED_ACTIVATIONS
    assert layouts_in(packed) == layouts


def test_the_transposed_stacks_of_qwen3_vl(tmp_path):
    plain = saved(tmp_path / "model", "qwen3_vl_moe_text", **SIZES | QWEN_MOE)
    stacks = {name: stack for name, stack in load_oracle(plain).state_dict().items() if ".experts." in name}
    edit_tensors(plain / "model.safetensors", {name: stack.mT.contiguous() for name, stack in stacks.items()})
    published = publish(plain, Format(BLOCKS, stacked(by_block, is_transposed=True), None, EXPERTS))
    assert error_against(load_oracle(plain), published, kernels="reference") < EXACT


@pytest.mark.parametrize(("family", "config", "form"), [("llama", {}, "fp8"), ("gpt_oss", EVERY_EXPERT, "mxfp4")])
def test_transformers_reads_the_same_files_alike(tmp_path, family, config, form):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "head_dim": 64, "initializer_range": 0.04}
    published = publish(saved(tmp_path / "model", family, **sizes | config), form)
    edit_json(published / "config.json", quantization_config=FORMATS[form].config | {"dequantize": True})
    oracle = AutoModelForCausalLM.from_pretrained(published, dtype=torch.float32, attn_implementation="eager")
    assert error_against(oracle.float(), published, kernels="reference") < EXACT


def test_modelopts_own_file_is_read(tmp_path):
    plain = saved(tmp_path / "model")
    published = publish(plain, FORMATS["nvfp4"], in_own_file=True)
    attention = "model.layers.0.self_attn"
    of_the_cache = [f"{attention}.{kind}_proj.{kind}_{leaf}" for kind in "kv" for leaf in ("scale", "bias")]
    edit_tensors(published / "model.safetensors", dict.fromkeys(of_the_cache, torch.ones(())))
    assert error_against(load_oracle(plain), published, kernels="reference", quantization="modelopt") < EXACT
    with pytest.raises(ValueError, match="--quantization is awq, but the checkpoint is modelopt"):
        small_engine(published, quantization="awq")
    edit_json(published / "hf_quant_config.json", quantization={"quant_algo": "W4A16_AWQ"})
    with pytest.raises(ValueError, match=r"in hf_quant_config\.json, quant_algo 'W4A16_AWQ' is not supported"):
        small_engine(published)


def test_modelopts_file_comes_before_what_a_text_config_kept(tmp_path):
    plain = saved(tmp_path / "model", "qwen3_vl_text")
    published = publish(plain, "nvfp4", in_own_file=True)
    text = json.loads((published / "config.json").read_text())["text_config"]
    edit_json(published / "config.json", text_config=text | {"quantization_config": {"quant_method": "awq"}})
    assert error_against(load_oracle(plain), published, kernels="reference", quantization="modelopt") < EXACT


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (BLOCKS, ["fp8"]),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, ["mxfp4"]),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}, ["gptq"]),
        (modelopt("W4A16_NVFP4", config_groups={"group_0": {}}, kv_cache_scheme={"num_bits": 8}), ["modelopt"]),
        (modelopt(None, kv_cache_quant_algo="FP8", kv_cache_quantized_layers={"x": {}}), ["modelopt"]),
        ({"quant_library": "modelopt", "quant_algo": "FP8"}, ["modelopt", "fp8"]),
        ({"quant_method": "modelopt_fp4", "quantization": {"quant_algo": "MXFP4"}}, ["modelopt", "mxfp4"]),
    ],
)
def test_what_the_quantization_flag_may_call_a_checkpoint(config, names):
    assert stored_quantization(config).names == names


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (modelopt("NVFP4_SVD"), "quant_algo 'NVFP4_SVD'"),
        (modelopt("NVFP4", has_zero_point=True), "has_zero_point"),
        (modelopt("NVFP4", lora_rank=32), "lora_rank"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "W4A8_AWQ"}}), "'W4A8_AWQ'"),
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "FP8", "packing": "x"}}), "packing"),
        (modelopt("MIXED_PRECISION", quantized_layers=["a"]), "wrong type"),
        (BLOCKS | {"weight_block_size": [128, 0]}, r"blocks of \[128, 0\]"),
        (BLOCKS | {"expert_dtype": "fp6"}, "expert_dtype"),
        ({"quant_method": "mxfp4", "swizzled": True}, "swizzled"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=message):
        stored_quantization(config)


def with_byte(value):
    def change(tensor):
        changed = tensor.contiguous().clone()
        changed.view(torch.uint8)[1, 1] = value
        return changed

    return change


@pytest.mark.parametrize(
    ("form", "ending", "change", "message"),
    [
        ("fp8", "", with_byte(0x7F), r"up_proj\.weight holds NaN"),
        ("fp8", "", with_byte(0xFF), r"up_proj\.weight holds NaN"),
        ("fp8, e5m2", "", with_byte(0x7C), r"up_proj\.weight, once dequantised .* holds NaN or infinity"),
        ("fp8", "", lambda levels: levels[1:], r"has shape \[199, 160\], but the config implies \[200, 160\]"),
        ("fp8", "_scale_inv", lambda scales: scales / 0, "weight_scale_inv holds NaN or infinity"),
        ("fp8", "_scale_inv", lambda scales: scales[:1], r"has shape \[1, 2\], which does not fit .* blocks of"),
        ("fp8", "_scale_inv", lambda scales: scales.int(), "weight_scale_inv is stored as torch.int32"),
        ("fp8", "_scale_inv", lambda scales: None, "has no scale beside it"),
        ("fp8", "", lambda levels: levels.bfloat16(), "is stored as torch.bfloat16 beside a scale"),
        ("modelopt mxfp8", "_scale", with_byte(0xFF), "weight_scale holds NaN"),
        ("modelopt mxfp4", "_scale", with_byte(0xFF), "weight_scale holds NaN"),
        ("modelopt mxfp4", "_scale", lambda scales: scales.view(E4M3), "no weight_scale_2"),
        ("nvfp4", "_scale", with_byte(0x7F), "weight_scale holds NaN"),
        ("nvfp4", "_scale", lambda scales: scales.T, r"weight_scale has shape \[10, 200\]"),
        ("nvfp4", "_scale_2", lambda scale: scale * torch.nan, "weight_scale_2 holds NaN"),
        ("nvfp4", "_scale_2", lambda scale: scale.repeat(2), "2 global scales"),
        ("nvfp4", "_scale_2", lambda scale: None, "no weight_scale_2"),
        ("nvfp4", "", lambda levels: levels[:, 1:], r"has shape \[200, 158\]"),
        ("nvfp4", "", lambda levels: levels.flatten(), "do not fit one another"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, form, ending, change, message):
    stored, _ = FORMATS[form].write(WEIGHT, torch.randn(SHAPE))
    if (changed := change(stored.pop(WEIGHT + ending))) is not None:
        stored[WEIGHT + ending] = changed
    with weights_of(tmp_path, FORMATS[form].config, stored) as weights, pytest.raises(ValueError, match=message):
        weights.read_matrix(MODULE, *SHAPE)


def test_a_stack_that_does_not_fit_is_refused(tmp_path):
    stored, _ = stacked(by_block)(STACK, torch.randn(3, *SHAPE))
    with weights_of(tmp_path, BLOCKS, stored) as weights, pytest.raises(ValueError, match=r"implies \[4, 200, 160\]"):
        weights.read_quantized_stack(STACK, 4, *SHAPE)
    stored[f"{STACK}_scale_inv"] = stored[f"{STACK}_scale_inv"][:2]
    with weights_of(tmp_path, BLOCKS, stored) as weights, pytest.raises(ValueError, match="does not fit 3 experts"):
        list(weights.read_quantized_stack(STACK, 3, *SHAPE))
