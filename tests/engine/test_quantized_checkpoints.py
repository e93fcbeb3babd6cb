"""Checkpoints in each published format, against transformers on the weights that they stand for."""

import shutil

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from continuo.engine.weights.published.integers import integer_matrix
from continuo.engine.weights.published.scales import Grid
from continuo.kernels.layouts import Quantized
from continuo.kernels.quantize import as_floats
from support.checkpoints import edit_json, make_checkpoint
from support.engines import inline, largest_logprob_error, load_oracle, random_prompt
from support.published import layouts_in, watch_packing

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 5}
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "initializer_range": 0.06}
# Every expert is chosen, because rounding can change a close choice.
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 3},
    "phi3": {"pad_token_id": 0, "partial_rotary_factor": 0.5},
}


def rounded(weight, bits, size, shuffles=False, is_symmetric=False):
    """Levels, zeros, scales, each input's group, and the weights that they make."""
    groups = (torch.randperm if shuffles else torch.arange)(weight.shape[1]) // (size or weight.shape[1])
    count = int(groups.max()) + 1
    most = 2**bits - 1
    scales = torch.stack([weight[:, groups == i].abs().amax(1) for i in range(count)], 1).mul(2.2 / most).half()
    zeros = torch.randint(most // 2 - 1, most // 2 + 3, scales.shape)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if is_symmetric else zeros
    levels = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most).long()
    return levels, zeros, scales, groups, (levels - zeros[:, groups]) * scales[:, groups].float()


def words(values, bits, order=None):
    """Packs each row into 32-bit words. `order` lists which value each place holds, from the lowest bits."""
    by_word = values.reshape(len(values), -1, 32 // bits)
    return sum(by_word[:, :, index] << bits * place for place, index in enumerate(order or range(32 // bits))).int()


def awq(weight):
    levels, zeros, scales, _, meant = rounded(weight, 4, 64)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(levels.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, meant


def gptq(weight, bits=4, size=32, shuffles=False, less=1, is_symmetric=False):
    levels, zeros, scales, groups, meant = rounded(weight, bits, size, shuffles, is_symmetric)
    packed = {"qweight": words(levels, bits).T, "qzeros": words(zeros.T - less, bits)}
    return packed | {"scales": scales.T, "g_idx": groups.int(), "bias": torch.zeros(len(weight)).half()}, meant


def compressed(weight):
    levels, zeros, scales, _, meant = rounded(weight, 4, 64)
    signed = {"weight_packed": (levels, 1), "weight_zero_point": (zeros, 0)}
    packed = {name: pack_to_int32((values - 8).to(torch.int8), 4, axis) for name, (values, axis) in signed.items()}
    return packed | {"weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, meant


def fp8(weight, tall, wide, name="weight_scale"):
    tall = tall or len(weight)
    wide = wide or weight.shape[1]
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], (tall, wide), ceil_mode=True)[0] / 448
    spread = scales[torch.arange(len(weight)) // tall][:, torch.arange(weight.shape[1]) // wide]
    values = (weight / spread).to(torch.float8_e4m3fn)
    stored = {
        "weight": values,
        name: scales.squeeze() if scales.numel() == 1 else scales,
        "input_scale": torch.ones(()),
    }
    return stored, values.float() * spread


def scheme(form, **weights):
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}


GPTQ = {"quant_method": "gptq", "bits": 4}
EXACT = 1e-4
# The most error in a logprob, by layout. q4_1 holds its offsets in float16, and int8 is a second rounding.
ERRORS = {"fp8": EXACT, "q4_0": EXACT, "q8_0": EXACT, "q4_1": 0.01, "int8": 0.1}
# The config, how a matrix is stored, and the layout that it is held in.
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "version": "GEMM"}, awq, "q4_1"),
    "gptq": (GPTQ, gptq, "q4_1"),
    "gptq, symmetric": (GPTQ, lambda weight: gptq(weight, is_symmetric=True), "q4_0"),
    "gptq, groups that do not divide": (GPTQ | {"group_size": 128}, lambda weight: gptq(weight, size=128), "q4_1"),
    "gptq v2, one group": (
        GPTQ | {"checkpoint_format": "gptq_v2"},
        lambda weight: gptq(weight, size=0, less=0),
        "q4_1",
    ),
    "gptq in activation order": (GPTQ | {"desc_act": True}, lambda weight: gptq(weight, shuffles=True), "int8"),
    "gptq, 8 bits": (GPTQ | {"bits": 8}, lambda weight: gptq(weight, bits=8), "int8"),
    "gptq, 8 bits, symmetric": (GPTQ | {"bits": 8}, lambda weight: gptq(weight, bits=8, is_symmetric=True), "q8_0"),
    "packed": (scheme("pack-quantized", type="int", num_bits=4), compressed, "q4_1"),
    "fp8": ({"quant_method": "fp8"}, lambda weight: fp8(weight, 0, 0), "fp8"),
    "fp8 by output": (scheme("float-quantized", type="float", num_bits=8), lambda weight: fp8(weight, 1, 0), "fp8"),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [48, 128]},
        lambda weight: fp8(weight, 48, 128, "weight_scale_inv"),
        "fp8",
    ),
}


def publish(tmp_path, form, family="llama"):
    """Returns the quantised checkpoint, and a plain one of the weights that it means."""
    config, store, _ = FORMATS[form]
    plain = make_checkpoint(tmp_path / "plain", family, **SIZES, **FAMILIES[family])
    published = shutil.copytree(plain, tmp_path / "published")
    weights = load_file(plain / "model.safetensors")
    stored = {}
    for name, weight in weights.items():
        if ".layers." in name and weight.ndim == 2 and not name.endswith("gate.weight"):
            parts, weights[name] = store(weight.clone())
            stored |= {name.removesuffix("weight") + part: tensor.contiguous() for part, tensor in parts.items()}
        else:
            stored[name] = weight
    for folder, tensors in ((published, stored), (plain, weights)):
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "new", {"format": "pt"})
        (tmp_path / "new").replace(folder / "model.safetensors")
    edit_json(published / "config.json", quantization_config=config)
    return published, plain


@pytest.mark.parametrize(
    ("form", "family"), [*((form, "llama") for form in FORMATS), ("awq", "mixtral"), ("gptq", "phi3")]
)
def test_a_published_format(tmp_path, caplog, monkeypatch, form, family):
    """The reference shows what loading loses. The native kernels also round their activations to 8 bits."""
    published, plain = publish(tmp_path, form, family)
    layout = FORMATS[form][2]
    packed = watch_packing(monkeypatch)
    for kernels, most in (("reference", ERRORS[layout]), ("auto", 0.15)):
        with inline(published, kernels=kernels, dtype="float32") as engine:
            (result,) = engine.generate(random_prompt(50), GREEDY)
        assert largest_logprob_error(load_oracle(plain), result) < most
    assert layouts_in(packed) == {layout}
    assert "no use for" not in caplog.text


def test_the_slower_path_needs_no_library_for_a_format(tmp_path):
    published, plain = publish(tmp_path, "gptq, symmetric")
    with inline(published, kernels="reference", dtype="float32", model_impl="transformers") as engine:
        (result,) = engine.generate(random_prompt(50), GREEDY)
    assert largest_logprob_error(load_oracle(plain), result) < EXACT


@pytest.mark.parametrize(("size", "is_kept"), [(1e-3, True), (1e-7, False), (1e6, False)])
def test_integers_are_kept_only_if_float16_holds_their_scales(size, is_kept):
    levels = torch.randint(256, (4, 40), dtype=torch.uint8)
    scales = size * (1 + torch.rand(4, 1))
    scales[0] *= 1e-3  # as for an output that training left unused
    matrix = integer_matrix(levels, Grid(scales, torch.zeros(40, dtype=torch.long)), None, 8)
    assert isinstance(matrix, Quantized) == is_kept
    torch.testing.assert_close(as_floats(matrix), (levels - 128.0) * scales, rtol=2**-11, atol=0.01 * size)


def test_what_does_not_fit_is_explained(tmp_path, tiny):
    published, _ = publish(tmp_path, "awq")
    inline(published, quantization="awq").close()
    with pytest.raises(ValueError, match="was not"):
        inline(tiny, quantization="awq")
    for changes, message in [
        ({"intermediate_size": 64}, r"gate_proj has shape \[192, 128\]"),
        ({"quantization_config": GPTQ}, r"q_proj has shape"),
        ({"quantization_config": GPTQ | {"bits": 3}}, "bits 3"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "'gemv'"),
    ]:
        edit_json(published / "config.json", **changes)
        with pytest.raises(ValueError, match=message):
            inline(published)
