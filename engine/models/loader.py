"""Reads a model's parts by name, and packs them for a back end."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from continuo.configs.model import ModelConfig
from continuo.engine.models.caches import CachePlan
from continuo.engine.models.families.names import WeightNames
from continuo.engine.models.layers.linear import Linear
from continuo.engine.models.layers.lora import LoRAAdapter, fuse_pairs
from continuo.engine.models.parallel import NO_TP, TensorParallel, select_rows
from continuo.kernels.ops import MatrixGroup, Norm, Ops
from continuo.kernels.quantize import Quantized, Weight, as_floats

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


class Part(NamedTuple):
    """Some rows of a linear module, in the order wanted."""

    module: str
    outputs: int  # of the whole module
    rows: Tensor | None = None  # None stands for all


class Loader:
    """Builds one model's parts. It takes names that are relative to the model's root, and finds that root itself."""

    def __init__(self, context: LoadContext, model_config: ModelConfig, names: WeightNames) -> None:
        self.context = context
        self.ops = context.ops
        self.tp = context.tp
        self.model_config = model_config
        self.names = names
        self._weights = context.weights
        self.caches = CachePlan(model_config)
        self._root, self._layers = self._find_root()

    def layer(self, index: int) -> str:
        """Returns a layer's name."""
        return f"{self._layers}.{index}"

    def first_stored(self, names: Sequence[str]) -> str:
        """Returns the first of several spellings that the checkpoint has, or else the very first."""
        return next((name for name in names if name in self), names[0])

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
        names = self.names
        is_plain = names.has_plain_outer_norm and module == names.outer_norm
        offset = 1 if names.norm == "rms_plus_one" and not is_plain else 0
        return self._read_vector(module, width, "weight", "gamma").float() + offset

    def norm(self, module: str, width: int | None = None, scale: float = 1.0, eps: float | None = None) -> Norm:
        """Loads a norm, by default of the hidden state, with `scale` folded into its result."""
        width = width or self.model_config.hidden_size
        bias = None
        if self.names.norm == "layer":
            has_bias = self.model_config.has_norm_bias
            stored = self._read_vector(module, width, "bias", "beta").float() if has_bias else torch.zeros(width)
            bias = self.ops.pack_vector(stored * scale)
        weight = self.ops.pack_vector(self.norm_weight(module, width) * scale)
        return Norm(weight, eps or self.model_config.norm_eps, bias)

    def vector(self, name: str, size: int, indices: Tensor | None = None) -> Tensor:
        """Loads a vector, or these elements of it, in float32."""
        values = self.read(name, size)
        return self.ops.pack_vector(values if indices is None else values[indices])

    def linear(self, parts: Sequence[Part], inputs: int, has_bias: bool = False, is_exact: bool = False) -> Linear:
        """Loads the parts as one fused layer. One that `is_exact` is never quantised."""
        parts = [_simplified(part) for part in parts]
        bias = None
        if has_bias:
            biases = (select_rows(self.read(f"{module}.bias", size)[:, None], rows) for module, size, rows in parts)
            bias = torch.cat(list(biases)).flatten()
        weights = [self.read_matrix(module, size, inputs, rows) for module, size, rows in parts]
        if is_exact:
            matrix = self.ops.pack_matrix(list(map(as_floats, weights)), bias)
        else:
            (weights,), bits = self._in_one_format([weights], (part.module for part in parts))
            matrix = self.ops.pack_matrix(weights, bias, bits)
        modules = [(self.full_names(module), size) for module, size, _ in parts]
        return self.context.linear_with_lora(matrix, modules, inputs, _rows_among_all(parts))

    def gathered_linear(self, module: str, outputs: int, inputs: int, has_bias: bool = False) -> Linear:
        """Loads this rank's shard of a layer that all-gathers its outputs."""
        shard = self.linear([Part(module, outputs, self.tp.rows(outputs))], inputs, has_bias)
        return self.context.with_all_gather(shard, outputs)

    def router(self, module: str, num_experts: int, has_bias: bool, aliases: Sequence[str]) -> Linear:
        """Loads a MoE router. It is never quantised, since a small error there picks another expert."""
        hidden = self.model_config.hidden_size
        bias = self.read(f"{module}.bias", num_experts) if has_bias else None
        matrix = self.ops.pack_matrix([as_floats(self.read_matrix(module, num_experts, hidden))], bias)
        return self.context.linear_with_lora(matrix, [(self.full_names(*aliases), num_experts)], hidden)

    def matrix_group(
        self, members: list[list[Weight]], modules: Iterable[str], biases: Tensor | None = None
    ) -> MatrixGroup[Any]:
        """Packs one fused matrix for each member. `modules` are the names that they may have been read from."""
        members, bits = self._in_one_format(members, modules)
        return self.ops.pack_group(members, bits, biases)

    def table(self, weight: Weight) -> Any:
        """Packs an embedding or the head."""
        return self.ops.pack_matrix([as_floats(weight)], bits=self.context.table_bits)

    def _find_root(self) -> tuple[str, str]:
        """Returns the prefix of this model's names in the checkpoint, and the name of its list of layers."""
        names = self.names
        for root in names.roots:
            for layers in names.layers:
                norms = (f"{root}{layers}.0.{norm}" for norm in (names.mixer_norm, names.ffn_norm))
                if any(f"{norm}.{leaf}" in self._weights for norm in norms for leaf in ("weight", "gamma")):
                    return root, layers
        return names.roots[0], names.layers[0]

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


def _simplified(part: Part) -> Part:
    """Returns a part with None for its rows if it has them all in order, so that they are not copied."""
    is_whole = part.rows is not None and torch.equal(part.rows, torch.arange(part.outputs))
    return Part(part.module, part.outputs) if is_whole else part


def _rows_among_all(parts: Sequence[Part]) -> Tensor | None:
    """Returns the parts' rows in a matrix of all their whole modules, one after another."""
    if all(part.rows is None for part in parts):
        return None
    rows = []
    start = 0
    for part in parts:
        rows.append(start + (torch.arange(part.outputs) if part.rows is None else part.rows))
        start += part.outputs
    return torch.cat(rows)
