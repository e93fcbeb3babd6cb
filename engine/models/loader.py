"""Reads a model's parts by name, and packs them for a back end."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.engine.models.families.base import WeightNames
from continuo.engine.models.layers.linear import Linear
from continuo.engine.models.layers.lora import LoRAAdapter, fuse_pairs
from continuo.engine.models.parallel import NO_TP, TensorParallel, select_rows
from continuo.kernels.ops import MatrixGroup, Norm, Ops
from continuo.kernels.quantize import Quantized, Weight, as_floats, shape_of

TABLE_BITS = 8  # for the embeddings and the head of any quantised model: 4 bits cost too much quality there


class Weights(abc.ABC):
    """The tensors that a model is built from, by their Hugging Face names. engine/weights has the implementations."""

    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        """Returns a tensor, or these rows of it. Raises `BadInputError` if it is missing or has another shape."""

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self

    def is_compressed(self, module: str) -> bool:
        """Tells whether the checkpoint stores the module's matrix as quantised levels."""
        return False

    def stored_tensors(self) -> dict[str, Tensor] | None:
        """Returns all of the checkpoint's tensors, or None if there is no checkpoint. They may be mapped from files."""
        return None

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Weight:
        """Returns a linear module's matrix, which may still be quantised."""
        return self.read(f"{module}.weight", outputs, inputs, rows=rows)

    def tie(self, first: str, second: str, *shape: int) -> None:  # noqa: B027
        """Declares that two names are one tensor, so that an update to either is an update to both."""

    def overwrite(self, name: str, tensor: Tensor) -> None:  # noqa: B027
        """Applies any updates, in place, to a tensor that transformers has loaded itself."""


@dataclass(frozen=True)
class LoadContext:
    """The back end, the weights and the options that a model is built with."""

    ops: Ops[Any]
    weights: Weights
    bits: int | None = None  # as --quantization asks
    adapters: Sequence[LoRAAdapter] = ()
    tp: TensorParallel = NO_TP

    @property
    def table_bits(self) -> int | None:
        return TABLE_BITS if self.bits else None

    def linear_with_lora(
        self, matrix: Any, modules: Sequence[tuple[Sequence[str], int]], inputs: int, rows: Tensor | None = None
    ) -> Linear:
        """Returns the layer for a packed matrix, with what the adapters have for it.

        `modules` has the possible names and the number of outputs of each module that is fused in the matrix.
        """
        pairs = fuse_pairs(
            [[adapter.take_pair(names, outputs, inputs) for names, outputs in modules] for adapter in self.adapters]
        )
        if not pairs:
            return Linear(self.ops, matrix)
        downs = self.ops.pack_group([[down] for down, _ in pairs])
        ups = self.ops.pack_group([[select_rows(up, rows)] for _, up in pairs])
        return Linear(self.ops, matrix, lora=(downs, ups))

    def with_all_gather(self, linear: Linear, outputs: int) -> Linear:
        """Makes a layer that holds `tp.rows(outputs)` return all of its outputs."""
        if self.tp.size == 1:
            return linear
        # The closure must not hold `self`, which would keep the checkpoint's files mapped.
        ops = self.ops
        tp = self.tp
        return replace(linear, all_gather=lambda x: tp.all_gather(ops, x, outputs))


class Loader:
    """Builds one model's parts. It takes names that are relative to the model's root, and finds that root itself."""

    def __init__(self, context: LoadContext, model_config: ModelConfig, names: WeightNames) -> None:
        self.context = context
        self.ops = context.ops
        self.tp = context.tp
        self.model_config = model_config
        self.names = names
        self._weights = context.weights
        probe = f"{names.layers}.0.{names.attention_out}"
        self._root = next((root for root in names.roots if self._weights.has_matrix(root + probe)), names.roots[0])

    def __contains__(self, name: str) -> bool:
        return self._root + name in self._weights or self._weights.has_matrix(self._root + name)

    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        return self._weights.read(self._root + name, *shape, rows=rows)

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Weight:
        if self.names.is_transposed and f"{module}.weight" in self:
            return select_rows(self.read(f"{module}.weight", inputs, outputs).T, rows)
        return self._weights.read_matrix(self._root + module, outputs, inputs, rows)

    def tie(self, head: str, embedding: str, *shape: int) -> None:
        """Ties the head to the embedding. The head's name is not relative to the root."""
        self._weights.tie(head, self._root + embedding, *shape)

    def full_names(self, *modules: str) -> list[str]:
        """Returns the modules' names under every root, since an adapter's root may differ from the checkpoint's."""
        return [root + module for root in self.names.roots for module in modules]

    def norm_weight(self, module: str, width: int) -> Tensor:
        """Returns the float32 factors of a norm."""
        offset = 1 if self.names.norm == "rms_plus_one" else 0
        return self._read_vector(module, width, "weight", "gamma").float() + offset

    def norm(self, module: str, scale: float = 1.0) -> Norm:
        """Loads a norm of the hidden state, with `scale` folded into its result."""
        width = self.model_config.hidden_size
        bias = None
        if self.names.norm == "layer":
            bias = self.ops.pack_vector(self._read_vector(module, width, "bias", "beta").float() * scale)
        weight = self.ops.pack_vector(self.norm_weight(module, width) * scale)
        return Norm(weight, self.model_config.norm_eps, bias)

    def linear(self, outputs: Mapping[str, int], inputs: int, has_bias: bool, rows: Tensor | None = None) -> Linear:
        """Loads the modules in `outputs` as one fused layer. Any `rows` of it must be ordered module by module."""
        bias = None
        if has_bias:
            bias = torch.cat([self.read(f"{module}.bias", size) for module, size in outputs.items()])
            bias = bias if rows is None else bias[rows]
        parts = []
        start = 0
        for module, size in outputs.items():
            module_rows = None if rows is None else rows[(start <= rows) & (rows < start + size)] - start
            parts.append(self.read_matrix(module, size, inputs, module_rows))
            start += size
        (parts,), bits = self._in_one_format([parts], outputs)
        matrix = self.ops.pack_matrix(parts, bias, bits)
        modules = [(self.full_names(module), size) for module, size in outputs.items()]
        return self.context.linear_with_lora(matrix, modules, inputs, rows)

    def gathered_linear(self, module: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
        """Loads this rank's shard of a layer that all-gathers its outputs."""
        shard = self.linear({module: outputs}, inputs, has_bias, self.tp.rows(outputs))
        return self.context.with_all_gather(shard, outputs)

    def router(self, module: str, num_experts: int, aliases: Sequence[str]) -> Linear:
        """Loads a MoE router. It is never quantised, since a small error there picks another expert."""
        hidden = self.model_config.hidden_size
        matrix = self.ops.pack_matrix([as_floats(self.read_matrix(module, num_experts, hidden))])
        return self.context.linear_with_lora(matrix, [(self.full_names(*aliases), num_experts)], hidden)

    def matrix_group(self, members: list[list[Weight]], modules: Iterable[str]) -> MatrixGroup[Any]:
        """Packs one fused matrix for each expert. `modules` are the names that they may have been read from."""
        return self.ops.pack_group(*self._in_one_format(members, modules))

    def table(self, weight: Weight) -> Any:
        """Packs the embedding or the head."""
        assert shape_of(weight)[1] == self.model_config.hidden_size
        return self.ops.pack_matrix([as_floats(weight)], bits=self.context.table_bits)

    def _read_vector(self, module: str, width: int, name: str, old_name: str) -> Tensor:
        is_old = f"{module}.{name}" not in self and f"{module}.{old_name}" in self
        return self.read(f"{module}.{old_name if is_old else name}", width)

    def _in_one_format(
        self, members: list[list[Weight]], modules: Iterable[str]
    ) -> tuple[list[list[Weight]], int | None]:
        """Returns matrices that can be packed together, and the bits to pack them with.

        Compressed matrices keep their 4-bit levels if all have such levels, and 8 bits hold any others closely.
        Matrices that a quantised checkpoint stores as floats stay floats.
        """
        if all(isinstance(part, Quantized) for parts in members for part in parts):
            return members, 4
        is_compressed = any(self._weights.is_compressed(self._root + module) for module in modules)
        bits = self.context.bits or (8 if is_compressed else None)
        return [list(map(as_floats, parts)) for parts in members], bits
