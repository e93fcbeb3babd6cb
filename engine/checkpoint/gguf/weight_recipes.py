"""Says how each of transformers' weights is made from a GGUF model's tensors, undoing what the converter did."""

import functools
import math
import re

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from msgspec.structs import replace

from continuo.configs.errors import BadInputError
from continuo.engine.checkpoint.gguf.header import shown
from continuo.engine.checkpoint.gguf.index import FLOAT_TYPES, KEPT_TYPES, Recipe, Rows, StoredTensor, Swap
from continuo.engine.checkpoint.gguf.metadata import GGUFModel, Json
from continuo.engine.checkpoint.gguf.tensor_names import TENSOR_NAMES
from continuo.engine.models.families import FAMILIES

_Parts = dict[str, tuple[Rows, ...]]  # by the name, within its layer, that a file with nothing fused would have

_LEAVES = (".weight", ".bias")
_NO_EFFECT = (".input_scale", ".k_scale", ".v_scale")  # activations and the cache are not rounded to these
_IN_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,4})\.(.*)", re.DOTALL | re.ASCII)
_HALVES = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def plan_weights(
    model: GGUFModel, config: Json, interleaves_rope: bool
) -> tuple[dict[str, StoredTensor], dict[str, Recipe]]:
    """Returns the tensors that are read, and the recipes. Refuses a tensor that has no place."""
    names = TENSOR_NAMES[config["model_type"]]
    tensors = {name: _as_read(name, model) for name in model.tensors if not _has_no_effect(name, model)}
    scales = _attach_scales(tensors, names.in_layer)
    outer: _Parts = {}
    by_layer: list[_Parts] = [{} for _ in range(model.num_layers)]
    for name, tensor in tensors.items():
        found = _IN_LAYER.fullmatch(name)
        parts, key = (by_layer[int(found[1])], found[2]) if found and int(found[1]) < len(by_layer) else (outer, name)
        if name not in scales:
            parts[key] = (Rows(name, 0, tensor.num_rows),)

    recipes = _named(outer, names.outer)
    order_value_heads = _ValueHeads(model).reorder if _deals_value_heads(model) else None
    for index, parts in enumerate(by_layer):
        _unfuse(parts, tensors, model)
        if interleaves_rope:
            _separate_rope_pairs(parts, config["head_dim"])
        column_swap = order_value_heads(parts) if order_value_heads and "ssm_a" in parts else None
        for name, recipe in _named(parts, names.in_layer).items():
            is_state_output = name == "linear_attn.out_proj.weight"
            recipes[f"model.layers.{index}.{name}"] = replace(
                recipe, column_swap=column_swap if is_state_output else None
            )
    has_offset_norms = FAMILIES[config["model_type"]].weight_names.norm == "rms_plus_one"
    return tensors, {name: _with_changes(name, recipe, has_offset_norms) for name, recipe in recipes.items()}


def repeats_key_heads(model: GGUFModel) -> bool:
    """Tells whether Qwen3.5's value heads must stay in the file's order, each with its own copy of a key head.

    The converter deals the value heads out among the key heads, and ssm_out's inputs with them. A block of a K type
    spans two heads, so those inputs cannot be put back without changing their values.
    """
    if not _deals_value_heads(model):
        return False
    value_dim = model.size("ssm.inner_size") // model.size("ssm.time_step_rank")
    outputs = [tensor for name, tensor in model.tensors.items() if name.endswith(".ssm_out.weight")]
    return any(value_dim % tensor.block_size for tensor in outputs)


def _deals_value_heads(model: GGUFModel) -> bool:
    is_qwen3_5 = model.architecture in ("qwen35", "qwen35moe")
    return is_qwen3_5 and model.size("ssm.time_step_rank") != model.size("ssm.group_count")


def _has_no_effect(name: str, model: GGUFModel) -> bool:
    found = _IN_LAYER.fullmatch(name)
    only_drafts = found and model.num_layers <= int(found[1]) < model.get("block_count", int)
    return bool(only_drafts) or name.endswith(_NO_EFFECT)


def _as_read(name: str, model: GGUFModel) -> StoredTensor:
    """Returns a tensor with the shape that it is read in, and with how its type is held."""
    tensor = model.tensors[name]
    if name.endswith(".ssm_norm.weight"):
        tensor = replace(tensor, shape=(math.prod(tensor.shape),))
    elif name.endswith(".ffn_gate_inp_shexp.weight"):
        tensor = replace(tensor, shape=(1, math.prod(tensor.shape)))
    elif name.endswith(("_exps.weight", "_exps.bias")):
        if len(tensor.shape) < 2 or tensor.shape[0] != model.get("expert_count", int, 0):
            raise _misshapen(name)
        tensor = replace(tensor, is_stack=True)
    if tensor.type in FLOAT_TYPES:
        return tensor
    if not _can_widen(tensor.type) or tensor.row_size % tensor.block_size:
        raise BadInputError(f"its tensor {shown(name)} cannot be read in the type {tensor.type}")
    return replace(tensor, is_widened=tensor.type not in KEPT_TYPES)


@functools.cache
def _can_widen(type_name: str) -> bool:
    if type_name in KEPT_TYPES or type_name == "Q1_0":  # which weights/gguf_blocks.py reads itself
        return True
    kind = GGMLQuantizationType[type_name]
    try:
        quants.dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _attach_scales(tensors: dict[str, StoredTensor], known: dict[str, str]) -> set[str]:
    """Gives each NVFP4 matrix the tensor with its overall factor, and returns the names of those."""
    scales = set()
    for name, tensor in tensors.items():
        scale = f"{name.removesuffix('.weight')}.scale"
        if tensor.type == "NVFP4" and scale in tensors and scale.split(".", 2)[-1] not in known:
            if (tensors[scale].type, tensors[scale].shape) != ("F32", (tensor.count,)):
                raise _misshapen(scale)
            tensors[name] = replace(tensor, scale=scale)
            scales.add(scale)
    return scales


def _unfuse(parts: _Parts, tensors: dict[str, StoredTensor], model: GGUFModel) -> None:
    """Cuts up the tensors that hold several matrices."""

    def cut(fused: str, sizes: dict[str, int]) -> None:
        (rows,) = parts.pop(fused)
        if sum(sizes.values()) != len(rows) or min(sizes.values()) <= 0 or not parts.keys().isdisjoint(sizes):
            raise _misshapen(rows.tensor)
        start = 0
        for name, size in sizes.items():
            parts[name] = (rows.cut(start, start + size),)
            start += size

    def inputs_of(name: str) -> int:
        return tensors[parts[name][0].tensor].row_size if name in parts else 0

    for leaf in _LEAVES:
        for fused, halves in _HALVES.items():
            if rows := parts.get(fused + leaf):
                cut(fused + leaf, {half + leaf: len(rows[0]) // 2 for half in halves})
        if "attn_output.weight" in parts and (rows := parts.get(f"attn_qkv{leaf}")):
            has_gates = model.architecture in ("qwen35", "qwen35moe", "qwen3next")
            queries = inputs_of("attn_output.weight") * (2 if has_gates else 1)
            keys = (len(rows[0]) - queries) // 2
            cut(f"attn_qkv{leaf}", {f"attn_q{leaf}": queries, f"attn_k{leaf}": keys, f"attn_v{leaf}": keys})
    if rows := parts.get("attn_qkv_gate.weight"):
        gates = inputs_of("ssm_out.weight")
        cut("attn_qkv_gate.weight", {"attn_qkv.weight": len(rows[0]) - gates, "attn_gate.weight": gates})
    if model.architecture == "qwen3next" and (rows := parts.pop("ssm_ba.weight", None)):
        # Each key head has its value heads' strengths, and then their steps.
        heads = model.size("ssm.time_step_rank")
        size = heads // model.size("ssm.group_count")
        if len(rows[0]) != 2 * heads:
            raise _misshapen(rows[0].tensor)
        runs = tuple(rows[0].cut(start, start + size) for start in range(0, 2 * heads, size))
        parts |= {"ssm_beta.weight": runs[::2], "ssm_alpha.weight": runs[1::2]}


def _separate_rope_pairs(parts: _Parts, head_dim: int) -> None:
    for name in (module + leaf for module in ("attn_q", "attn_k") for leaf in _LEAVES):
        if name in parts:
            (rows,) = parts[name]
            if len(rows) % head_dim:
                raise _misshapen(rows.tensor)
            parts[name] = (rows.cut(0, len(rows), (head_dim // 2, 2, 1)),)


class _ValueHeads:
    """Qwen3.5's value heads. In the file, head h has the key head h % num_key_heads. Here, neighbours share one."""

    def __init__(self, model: GGUFModel) -> None:
        self._num_heads = model.size("ssm.time_step_rank")
        self._num_key_heads = model.size("ssm.group_count")
        self._per_key_head = self._num_heads // self._num_key_heads
        self._key_width = self._num_key_heads * model.size("ssm.state_size")
        self._value_dim = model.size("ssm.inner_size") // self._num_heads
        self._repeats_key_heads = repeats_key_heads(model)

    def reorder(self, parts: _Parts) -> Swap | None:
        """Changes a layer's parts, and returns the change that ssm_out's inputs need."""
        width = self._key_width
        copies = self._per_key_head if self._repeats_key_heads else 1
        for name in parts.keys() & {"attn_qkv.weight", "ssm_conv1d.weight"}:
            (rows,) = parts[name]
            values = self._values(rows, 2 * width, self._value_dim)
            parts[name] = (rows.cut(0, width),) * copies + (rows.cut(width, 2 * width),) * copies + (values,)
        sizes = dict.fromkeys(["ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias"], 1)
        for name, size in (sizes | {"attn_gate.weight": self._value_dim}).items():
            if name in parts:
                parts[name] = (self._values(parts[name][0], 0, size),)
        return self._swap(self._value_dim)

    def _values(self, rows: Rows, start: int, rows_per_head: int) -> Rows:
        if len(rows) != start + self._num_heads * rows_per_head:
            raise _misshapen(rows.tensor)
        return rows.cut(start, len(rows), self._swap(rows_per_head))

    def _swap(self, size: int) -> Swap | None:
        return None if self._repeats_key_heads else (self._per_key_head, self._num_key_heads, size)


def _named(parts: _Parts, table: dict[str, str]) -> dict[str, Recipe]:
    """Returns the recipes for these parts, by transformers' names."""
    left = dict(parts)
    runs: _Parts = {}
    for stored, name in table.items():
        is_whole_name = stored.endswith((*_LEAVES, ".scale")) or stored in ("ssm_a", "ssm_d")
        for leaf in ("",) if is_whole_name else _LEAVES:
            if stored + leaf in left:
                runs[name + leaf] = runs.get(name + leaf, ()) + left.pop(stored + leaf)
    if left:
        raise BadInputError(f"its tensor {shown(left[min(left)][0].tensor)} is not supported in this architecture")
    return {name: Recipe(rows) for name, rows in runs.items()}


def _with_changes(name: str, recipe: Recipe, has_offset_norms: bool) -> Recipe:
    if ".experts.gate_up_proj" in name:  # gpt-oss's, whose gates are the even rows
        if len(recipe.parts) != 2 or len(recipe.parts[0]) != len(recipe.parts[1]):
            raise _misshapen(recipe.parts[0].tensor)
        return replace(recipe, swap=(2, len(recipe.parts[0]), 1))
    if name.endswith(".A_log"):
        return replace(recipe, stored_as="minus_exp")
    if has_offset_norms and name.endswith("norm.weight") and ".linear_attn." not in name:
        return replace(recipe, stored_as="plus_one")
    return recipe


def _misshapen(name: str) -> BadInputError:
    return BadInputError(f"its tensor {shown(name)} does not have the shape that its keys and other tensors imply")
