"""Writes checkpoints in the published formats of small floats, beside plain ones of the weights that they stand for.

Each writer takes a weight's name and its floats. It returns the tensors to store, and what a library dequantises them
to: transformers for FP8 and MXFP4, and compressed-tensors for NVFP4, whose codes and scales ModelOpt stores too.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from safetensors.torch import load_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from continuo.kernels.cpu.matrices import MatrixPacker
from support.checkpoints import edit_json
from support.options import edit_tensors

E4M3 = torch.float8_e4m3fn
LINEARS = r"layers\.\d+\..*(proj\w*|\.w\d|fc\d|linear)(\.weight)?$"
EXPERTS = r"\.experts\..*(proj|\.w\d)(\.weight)?$"


def _largest(weight, tile):
    """Returns each tile's largest size, with some room that differs by tile so that a misplaced scale shows."""
    largest = functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    return largest * (1 + 3 * torch.rand(largest.shape))


def fp8(name, weight, tile=(0, 0), ending="_scale", shaped=lambda scales: scales, as_type=torch.float32, levels=E4M3):
    """A side of 0 in `tile` is the whole matrix's."""
    outputs, inputs = weight.shape
    tall, wide = tile[0] or outputs, tile[1] or inputs
    scales = _largest(weight, (tall, wide)) / 448
    if as_type.itemsize == 1:
        scales = scales.log2().ceil().exp2().to(torch.float8_e8m0fnu).view(as_type)
    else:
        scales = scales.to(as_type)
    whole_tiles = functional.pad(weight, (0, -inputs % wide, 0, -outputs % tall))
    restore = partial(Fp8Dequantize(None)._dequantize_one, scales=scales, output_dtype=torch.float32)
    codes = (whole_tiles / restore(torch.ones_like(whole_tiles))).to(levels)
    stored = {name: codes[:outputs, :inputs], name + ending: shaped(scales)}
    return stored, restore(codes)[:outputs, :inputs]


def mxfp4(name, weight, ending="_scale", as_type=torch.uint8, levels=torch.uint8):
    args = preset_name_to_scheme("MXFP4", []).weights
    scales = (_largest(weight, (1, 32)) / 6).log2().floor().exp2()
    packed = pack_fp4_to_uint8(quantize(weight, scales, None, args))
    exponents = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    meant = convert_moe_packed_tensors(packed.view(1, len(weight), -1, 16), exponents[None], dtype=torch.float32)[0].T
    stored_scales = exponents.view(as_type) if as_type.itemsize == 1 else scales
    return {name: packed.view(levels), name + ending: stored_scales}, meant


def nvfp4(name, weight, group=16):
    args = preset_name_to_scheme("NVFP4", []).weights.model_copy(update={"group_size": group})
    largest = _largest(weight, (1, group)) / 2
    whole = largest.max() / (6 * 448)
    scales = (largest / 6 / whole).to(E4M3)
    packed = pack_fp4_to_uint8(quantize(weight, scales.float() * whole, None, args))
    values = unpack_fp4_from_uint8(packed, *weight.shape, torch.float32)
    infix = "" if name.endswith(".weight") else "_weight"
    stored = {name: packed, f"{name}{infix}_scale": scales, f"{name}{infix}_scale_2": whole}
    return stored, dequantize(values, scales.float() * whole, args=args)


def with_extras(write, **extras):
    """Adds tensors to each module, or to each stack."""

    def written(name, weight):
        stored, meant = write(name, weight)
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        return stored | {stem + leaf: torch.tensor(value) for leaf, value in extras.items()}, meant

    return written


def nvfp4_awq(name, weight):
    factors = 0.5 + torch.rand(weight.shape[1])
    stored, meant = nvfp4(name, weight / factors)
    return stored | {name.removesuffix("weight") + "pre_quant_scale": factors}, meant * factors


def stacked(write, halves=False, is_transposed=False, keeps_channels=False):
    """Writes a stack one expert at a time, and with `halves` each gate apart from its up."""

    def one(name, weight):
        if not (halves and "gate_up" in name):
            return write(name, weight)
        (gate, gate_meant), (up, up_meant) = (write(name, half) for half in weight.chunk(2))
        both = {key: torch.cat([torch.atleast_1d(gate[key]), torch.atleast_1d(up[key])]) for key in gate}
        return both, torch.cat([gate_meant, up_meant])

    def written(name, weight):
        if weight.ndim == 2:
            return write(name, weight)
        experts = [one(name, (matrix.T if is_transposed else matrix).contiguous()) for matrix in weight]
        stored = {key: torch.stack([tensors[key] for tensors, _ in experts]) for key in experts[0][0]}
        meant = torch.stack([matrix for _, matrix in experts])
        if not is_transposed:
            return stored, meant
        is_kept = lambda key: stored[key].ndim < 3 or (keeps_channels and key != name and "down" in key)  # noqa: E731
        return {key: tensor if is_kept(key) else tensor.mT for key, tensor in stored.items()}, meant.mT

    return written


def gpt_oss_mxfp4(name, weight):
    stored, meant = stacked(partial(mxfp4, ending="_scales"))(name, weight.mT)
    blocks = stored.pop(name)
    return stored | {f"{name}_blocks": blocks.unflatten(2, (-1, 16))}, meant.mT


def modelopt(algorithm, **config):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]} | config


class Format(NamedTuple):
    config: dict
    write: Callable
    layout: str | None  # None if it is widened
    targets: str = LINEARS


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
BLOCKS = FP8 | {"weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False}
by_block = partial(fp8, tile=(128, 128), ending="_scale_inv")
by_tensor = partial(fp8, shaped=torch.squeeze)
by_channel = partial(fp8, tile=(1, 0))
mxfp8 = partial(fp8, tile=(1, 32), as_type=torch.uint8)

FORMATS = {
    "fp8": Format(BLOCKS, stacked(by_block), "fp8"),
    "fp8, e8m0 scales": Format(BLOCKS | {"scale_fmt": "ue8m0"}, partial(by_block, as_type=torch.float8_e8m0fnu), "fp8"),
    "fp8, blocks of 64": Format(FP8 | {"weight_block_size": [48, 64]}, partial(by_block, tile=(48, 64)), "fp8_32"),
    "fp8, blocks of 48": Format(FP8 | {"weight_block_size": [48, 48]}, partial(by_block, tile=(48, 48)), None),
    "fp8, e5m2": Format(BLOCKS | {"fmt": "e5m2"}, partial(by_block, levels=torch.float8_e5m2), None),
    "fp8 by tensor": Format(FP8, with_extras(by_tensor, input_scale=1.0), "fp8"),
    "mistral": Format(
        STATIC,
        with_extras(partial(by_tensor, ending="_scale_inv", as_type=torch.bfloat16), activation_scale=1.0),
        "fp8",
    ),
    "fbgemm": Format({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, by_channel, "fp8"),
    "mxfp8": Format({"quant_method": "mxfp8"}, partial(mxfp8, ending="_scale_inv"), "fp8_32"),
    "fp4 experts": Format(
        BLOCKS | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"},
        stacked(partial(mxfp4, ending="_scale_inv", as_type=torch.float8_e8m0fnu, levels=torch.int8)),
        "mxfp4",
        EXPERTS,
    ),
    "fp4 experts, float scales": Format(
        BLOCKS | {"expert_dtype": "fp4"},
        partial(mxfp4, ending="_scale_inv", as_type=torch.float32, levels=torch.int8),
        None,
        EXPERTS,
    ),
    "mxfp4": Format({"quant_method": "mxfp4"}, gpt_oss_mxfp4, "mxfp4", EXPERTS),
    "modelopt fp8": Format(modelopt("FP8"), with_extras(by_tensor, input_scale=1.0), "fp8"),
    "modelopt fp8 by channel": Format(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), partial(by_channel, shaped=torch.flatten), "fp8"
    ),
    "modelopt fp8 by block": Format(
        modelopt("fp8_pb_wo"), partial(fp8, tile=(128, 128), shaped=lambda scales: scales[:, None, :, None]), "fp8"
    ),
    "modelopt mxfp8": Format(modelopt("MXFP8"), mxfp8, "fp8_32"),
    "modelopt mxfp4": Format(modelopt("MXFP4"), mxfp4, "mxfp4"),
    "nvfp4": Format(
        modelopt("NVFP4", group_size=16), with_extras(stacked(nvfp4, halves=True), input_scale=1.0), "nvfp4"
    ),
    "nvfp4, groups of 32": Format(modelopt("W4A8_NVFP4_FP8", group_size=32), partial(nvfp4, group=32), "nvfp4"),
    "nvfp4 awq": Format(modelopt("NVFP4_AWQ", has_zero_point=False, pre_quant_scale=True), nvfp4_awq, None),
}


def publish(plain, form, in_own_file=False):
    """Returns a quantised copy of a checkpoint, and changes `plain` to the weights that the copy stands for."""
    form = FORMATS[form] if isinstance(form, str) else form
    published = shutil.copytree(plain, plain.with_name(f"{plain.name}-published"))
    stored = {}
    meant = {}
    torch.manual_seed(0)
    for name, weight in load_file(plain / "model.safetensors").items():
        if weight.ndim > 1 and re.search(form.targets, name) and not name.endswith("bias"):
            tensors, meant[name] = form.write(name, weight.float())
            stored |= {name: None} | {key: tensor.contiguous() for key, tensor in tensors.items()}
    assert meant
    edit_tensors(published / "model.safetensors", stored)
    edit_tensors(plain / "model.safetensors", {name: weight.contiguous() for name, weight in meant.items()})
    if in_own_file:
        details = {key: value for key, value in form.config.items() if key != "quant_method"}
        details["exclude_modules"] = details.pop("ignore")
        contents = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": details}
        (published / "hf_quant_config.json").write_text(json.dumps(contents))
    else:
        edit_json(published / "config.json", quantization_config=form.config)
    return published


class Packed(NamedTuple):
    kind: object  # a layout's name, or a type of float
    num_weights: int
    num_bytes: int


def watch_packing(monkeypatch):
    """Returns a list, which gains each run of outputs that the CPU kernels pack."""
    seen = []
    usual = MatrixPacker._pack_piece

    def pack(packer, parts, *rest):
        piece = usual(packer, parts, *rest)
        kind = parts[0].dtype if isinstance(parts[0], torch.Tensor) else parts[0].layout.name
        seen.append(Packed(kind, piece.outputs * piece.inputs, piece.panels.nbytes))
        return piece

    monkeypatch.setattr(MatrixPacker, "_pack_piece", pack)
    return seen


def layouts_in(packed):
    return {piece.kind for piece in packed if isinstance(piece.kind, str)}
