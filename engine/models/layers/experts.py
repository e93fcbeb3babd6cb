"""Loads the matrices of a layer's routed experts, in each way that checkpoints store them."""

from typing import Any

import torch

from continuo.configs.layers import MoESpec
from continuo.engine.models.loader import Loader
from continuo.kernels.ops import MatrixGroup
from continuo.kernels.quantize import Weight

ExpertMatrices = tuple[MatrixGroup[Any], MatrixGroup[Any]]

# One family's checkpoints differ in these names, by the version of transformers that saved them.
_STACKED_NAMES = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("experts.up_proj", "experts.down_proj"),
)
_GATED_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_UNGATED_NAMES = (("up_proj", "down_proj"),)


def load_experts(loader: Loader, spec: MoESpec, moe: str) -> ExpertMatrices:
    """Loads this rank's shard of every expert in the module `moe`."""
    if loader.names.experts.is_interleaved:
        return _load_interleaved(loader, spec, moe)
    for first, second in _STACKED_NAMES:
        if f"{moe}.{first}" in loader:
            return _load_stacked(loader, spec, f"{moe}.{first}", f"{moe}.{second}")
    return _load_separate(loader, spec, moe)


def _sizes(loader: Loader, spec: MoESpec) -> tuple[int, int]:
    return spec.latent_size or loader.model_config.hidden_size, spec.expert.intermediate_size


def _load_stacked(loader: Loader, spec: MoESpec, first: str, second: str) -> ExpertMatrices:
    """Loads experts that are stored as two tensors of [experts, outputs, inputs]."""
    width, inner = _sizes(loader, spec)
    groups = 2 if spec.expert.activation.is_gated else 1

    def load(name: str, outputs: int, inputs: int, rows: torch.Tensor | None) -> MatrixGroup[Any]:
        stack = loader.read_stack(name, (spec.num_experts, outputs, inputs), rows)
        return loader.ops.pack_group([[loader.as_asked(matrix, name)] for matrix in stack])

    return (
        load(first, groups * inner, width, loader.tp.rows(inner, groups)),
        load(second, width, inner, loader.tp.rows(width)),
    )


def _load_interleaved(loader: Loader, spec: MoESpec, moe: str) -> ExpertMatrices:
    """Loads gpt-oss's experts, which have biases, and are [experts, inputs, outputs] with gates as the even outputs."""
    width, inner = _sizes(loader, spec)
    gates_first = torch.arange(2 * inner).view(inner, 2).T.flatten()
    shard = loader.tp.rows(inner, 2)

    def load(name: str, outputs: int, inputs: int, rows: torch.Tensor | None) -> MatrixGroup[Any]:
        stack = loader.read_stack(name, (spec.num_experts, outputs, inputs), rows, is_transposed=True)
        biases = loader.read(f"{name}_bias", spec.num_experts, outputs)
        members = [[loader.as_asked(matrix, name)] for matrix in stack]
        return loader.ops.pack_group(members, biases if rows is None else biases[:, rows])

    return (
        load(f"{moe}.experts.gate_up_proj", 2 * inner, width, gates_first if shard is None else gates_first[shard]),
        load(f"{moe}.experts.down_proj", width, inner, loader.tp.rows(width)),
    )


def _load_separate(loader: Loader, spec: MoESpec, moe: str) -> ExpertMatrices:
    """Loads experts that are stored as two or three matrices each."""
    width, inner = _sizes(loader, spec)
    spellings = _GATED_NAMES if spec.expert.activation.is_gated else _UNGATED_NAMES
    *firsts, second = next((names for names in spellings if f"{moe}.experts.0.{names[0]}" in loader), spellings[0])

    def load(names: list[str], outputs: int, inputs: int) -> MatrixGroup[Any]:
        rows = loader.tp.rows(outputs)

        def read(module: str) -> Weight:
            return loader.as_asked(loader.read_matrix(module, outputs, inputs, rows), module)

        return loader.ops.pack_group(
            [[read(f"{moe}.experts.{index}.{name}") for name in names] for index in range(spec.num_experts)]
        )

    return load(firsts, inner, width), load([second], width, inner)
