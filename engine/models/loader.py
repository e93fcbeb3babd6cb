"""Reads a model's parts by name, and packs them for a back end."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from continuo.configs.model import Activation, ModelConfig
from continuo.engine.models.adapter_tables import AdapterHeads
from continuo.engine.models.layers.lora import LoRAAdapter, fused_updates
from continuo.engine.models.layouts import WeightNames
from continuo.engine.models.parallel import NO_TP, TensorParallel
from continuo.engine.models.weights import Weights, select_rows
from continuo.kernels.ops import AllGather, MatrixGroup, Norm, Ops
from continuo.kernels.quantize import Quantized, Weight, as_floats, bytes_per_weight, shape_of

TABLE_BITS = 8  # for the embeddings and the head of any quantised model: 4 bits cost too much quality there


def weight_bytes(shape: ModelConfig, dtype: torch.dtype, bits: int | None, num_floats: int = 0) -> int:
    """`num_floats` counts the layers' weights that a quantised checkpoint stores as floats."""

    def size(bits: int | None) -> float:
        return bytes_per_weight(bits) if bits else dtype.itemsize

    tables, stored = shape.num_table_parameters, shape.stored_quantization
    level_bits = min(bits or 8, stored.bits) if stored and stored.bits else bits
    layers = shape.num_parameters - tables
    floats = min(num_floats, layers)
    return int(tables * size(bits and TABLE_BITS) + floats * size(bits) + (layers - floats) * size(level_bits))


@dataclass(frozen=True, slots=True)
class Linear:
    ops: Ops[Any]
    matrix: Any
    updates: tuple[MatrixGroup[Any], MatrixGroup[Any]] | None = None  # the adapters', if any of them changes it
    join: AllGather | None = None  # if its outputs are a share, and the caller needs them all
    heads: AdapterHeads | None = None  # if it is the head, and an adapter has its own

    def __call__(self, x: Tensor, adapters: Tensor | None, activation: Activation | None = None) -> Tensor:
        ops = self.ops
        if adapters is None or not (self.updates or self.heads):
            out = ops.linear(x, self.matrix, activation)
        else:
            x = ops.activate(x, activation) if activation else x
            out = self.heads.linear(x, self.matrix, adapters) if self.heads else ops.linear(x, self.matrix)
            if self.updates:
                out = ops.grouped_mlp(x, adapters, self.updates, into=out)
        return self.join(out) if self.join else out


@dataclass(frozen=True)
class LoadContext:
    """All that a model is built from."""

    ops: Ops[Any]
    weights: Weights
    bits: int | None = None  # as --quantization asks
    adapters: Sequence[LoRAAdapter] = ()
    shards: TensorParallel = NO_TP

    def adapted(
        self, matrix: Any, parts: Sequence[tuple[Sequence[str], int]], inputs: int, rows: Tensor | None = None
    ) -> Linear:
        """`parts` has the spellings of each module in the matrix, and its outputs."""
        pairs = fused_updates([[own.take(*part, inputs) for part in parts] for own in self.adapters])
        if not pairs:
            return Linear(self.ops, matrix)
        downs, ups = [[down] for down, _ in pairs], [[select_rows(up, rows)] for _, up in pairs]
        return Linear(self.ops, matrix, (self.ops.pack_stack(downs), self.ops.pack_stack(ups)))

    def joined(self, linear: Linear, outputs: int) -> Linear:
        """For one that was given `shards.rows(outputs)`."""
        ops, shards = self.ops, self.shards
        return replace(linear, join=lambda x: shards.join(ops, x, outputs)) if shards.size > 1 else linear


class Loader:
    """Its names are relative to the model's root, which it finds among the layout's."""

    def __init__(self, source: LoadContext, shape: ModelConfig, layout: WeightNames) -> None:
        self.source, self.ops, self.shape, self.layout = source, source.ops, shape, layout
        self._weights, self.shards = source.weights, source.shards
        first_layer = f"{layout.layers}.0.{layout.attention_out}"
        self._root = next((own for own in layout.roots if self._weights.has_matrix(own + first_layer)), layout.roots[0])

    def __contains__(self, name: str) -> bool:
        return self._root + name in self._weights or self._weights.has_matrix(self._root + name)

    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        return self._weights.read(self._root + name, *shape, rows=rows)

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Weight:
        if self.layout.is_transposed and f"{module}.weight" in self:
            return select_rows(self.read(f"{module}.weight", inputs, outputs).T, rows)
        return self._weights.read_matrix(self._root + module, outputs, inputs, rows)

    def tie(self, head: str, embedding: str, *shape: int) -> None:
        self._weights.tie(head, self._root + embedding, *shape)

    def gains(self, module: str, width: int) -> Tensor:
        return self._vector(module, width, "weight", "gamma").float() + (self.layout.norm == "rms_plus_one")

    def norm(self, module: str, scale: float = 1.0) -> Norm:
        width, pack = self.shape.hidden_size, self.ops.pack_vector
        bias = (
            pack(self._vector(module, width, "bias", "beta").float() * scale) if self.layout.norm == "layer" else None
        )
        return Norm(pack(self.gains(module, width) * scale), self.shape.norm_eps, bias)

    def linear(self, outputs: Mapping[str, int], inputs: int, has_bias: bool, rows: Tensor | None = None) -> Linear:
        """One matrix for all the named modules, or these of its rows, which must come module by module."""
        bias = torch.cat([self.read(f"{name}.bias", size) for name, size in outputs.items()]) if has_bias else None
        parts, first = [], 0
        for name, size in outputs.items():
            own = None if rows is None else rows[(first <= rows) & (rows < first + size)] - first
            parts.append(self.read_matrix(name, size, inputs, own))
            first += size
        (parts,), bits = self._in_one_form([parts], outputs)
        matrix = self.ops.pack_matrix(parts, bias if bias is None or rows is None else bias[rows], bits)
        spelled = [([root + name for root in self.layout.roots], size) for name, size in outputs.items()]
        return self.source.adapted(matrix, spelled, inputs, rows)

    def joined_linear(self, module: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
        return self.source.joined(self.linear({module: outputs}, inputs, has_bias, self.shards.rows(outputs)), outputs)

    def router(self, module: str, experts: int, aliases: Sequence[str]) -> Linear:
        """Never quantised: a small error here picks another expert."""
        matrix = self.ops.pack_matrix([as_floats(self.read_matrix(module, experts, self.shape.hidden_size))])
        spellings = [root + name for root in self.layout.roots for name in aliases]
        return self.source.adapted(matrix, [(spellings, experts)], self.shape.hidden_size)

    def stack(self, members: list[list[Weight]], modules: Iterable[str]) -> MatrixGroup[Any]:
        """`modules` are those that the members were read from."""
        return self.ops.pack_stack(*self._in_one_form(members, modules))

    def table(self, weight: Weight) -> Any:
        assert shape_of(weight)[1] == self.shape.hidden_size
        return self.ops.pack_matrix([as_floats(weight)], bits=self.source.bits and TABLE_BITS)

    def _vector(self, module: str, width: int, name: str, old_name: str) -> Tensor:
        is_old = f"{module}.{name}" not in self and f"{module}.{old_name}" in self
        return self.read(f"{module}.{old_name if is_old else name}", width)

    def _in_one_form(
        self, members: list[list[Weight]], modules: Iterable[str]
    ) -> tuple[list[list[Weight]], int | None]:
        """Compressed matrices keep their 4-bit levels if they can, and 8 bits hold any others closely.

        Those that a quantised checkpoint has as floats stay floats.
        """
        if all(isinstance(part, Quantized) for parts in members for part in parts):
            return members, 4
        is_compressed = any(self._weights.is_compressed(self._root + module) for module in modules)
        bits = self.source.bits or (8 if is_compressed else None)
        return [list(map(as_floats, parts)) for parts in members], bits
