"""LoRA adapters, as stacks of small matrices among which each token chooses."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from continuo.configs.adapters import AdapterFiles
from continuo.configs.model import ModelConfig
from continuo.engine.weights.names import plain_name

_RANK_STEP = 16  # what tensor cores and vectors take at once
_PEFT_PREFIX = "base_model.model."
# Gemma 3's vision parts never run here, and only training reads VeLoRA's and MonteCLoRA's own tensors.
_NO_EFFECT = re.compile(r"(^|\.)(vision_tower|multi_modal_projector|lora_velora_embed|lora_monteclora_sampler)(\.|$)")
_WRAPPED = ("base_layer", "original_module", "token_adapter.base_layer")  # what PEFT calls a module that it wraps


class Table(NamedTuple):
    """The embedding or the head, whole, as the base model has it."""

    spellings: Sequence[str]
    weight: Tensor
    bias: Tensor | None = None


class LoRAAdapter:
    def __init__(self, files: AdapterFiles, tensors: Mapping[str, Tensor]) -> None:
        self._files = files
        self._subject = "the adapter in the model's folder" if files.is_default else f"the adapter {files.name!r}"
        if not tensors:
            raise ValueError(f"{self._subject} has no weights")
        self._unused = {
            name.removeprefix(_PEFT_PREFIX): tensor for name, tensor in tensors.items() if not _NO_EFFECT.search(name)
        }

    def take(self, spellings: Sequence[str], outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        """A module's A, and its B with the scale applied. Their rank is 0 if the adapter leaves it alone."""
        return self._take_pair(spellings, ("lora_A.weight", "lora_B.weight"), outputs, inputs)

    def has_tables(self, spellings: Sequence[str]) -> bool:
        """Tells whether it has more for these modules than `take` gives."""
        prefixes = tuple(f"{module}." for module in spellings)
        return any(name.startswith(prefixes) and not re.search(r"\.lora_[AB]\.", name) for name in self._unused)

    def take_tables(self, embedding: Table, head: Table | None, is_tied: bool) -> tuple[Tensor, Table | None]:
        """The embedding and the head as PEFT leaves them once it has loaded this adapter."""
        embedding_copy, embedding_base = self._take_saved(embedding.spellings, "weight", embedding.weight)
        head_copy, head_base = self._take_saved(head.spellings, "weight", head.weight) if head else (None, None)
        if is_tied:  # PEFT loads both into the one tensor, the head last
            embedding_base = head_base = _first(head_base, embedding_base, embedding.weight)
        embedded = _first(embedding_copy, embedding_base, embedding.weight)
        tokens = self._take_tokens(embedding, is_embedding=True)
        embedded = self._with_lora(embedding, _with_rows(embedded, tokens))
        if head is None:
            return embedded, None
        head_tokens = self._take_tokens(head, is_embedding=False, tied_to=tokens if is_tied else None)
        matrix = _with_rows(_first(head_copy, head_base, head.weight), head_tokens)
        bias = None if head.bias is None else _first(*self._take_saved(head.spellings, "bias", head.bias), head.bias)
        return embedded, Table(head.spellings, matrix, bias)

    def check_all_used(self, shape: ModelConfig) -> None:
        unused = set(self._unused)
        if shape.pooling and not any(layer.name.startswith("pooler.") for layer in shape.pooling.projections):
            # A target of "dense" also adapts BERT's pooler, which an embedder never runs.
            unused = {name for name in unused if not plain_name(name).startswith("pooler.")}
        if unused:
            raise ValueError(
                f"{self._subject} has {len(unused)} tensors that cannot be applied, such as {min(unused)}. "
                "Only LoRA on this model's linear layers, other than experts, and changes to its embedding and "
                "lm_head are supported; for the rest, merge it into its model with PEFT's merge_and_unload"
            )

    def _take_pair(
        self, spellings: Sequence[str], sides: tuple[str, str], outputs: int, inputs: int
    ) -> tuple[Tensor, Tensor]:
        for module in spellings:
            names = [f"{module}.{side}" for side in sides]
            if all(name in self._unused for name in names):
                if module not in self._files.targets:  # PEFT would leave these out
                    raise ValueError(
                        f"{self._subject} has weights for {module}, which its target_modules, exclude_modules and "
                        "layers_to_transform leave out. Correct its config, or remove those weights"
                    )
                down, up = (self._unused.pop(name).float() for name in names)
                if not len(down) or (down.shape, up.shape) != ((len(down), inputs), (outputs, len(down))):
                    raise ValueError(
                        f"{self._subject} was made for another model: its {module} has the shapes "
                        f"{list(down.shape)} and {list(up.shape)}, and this model's is [{outputs}, {inputs}]"
                    )
                return down, up * self._scale(module, len(down))
        return torch.zeros(0, inputs), torch.zeros(outputs, 0)

    def _take_saved(self, spellings: Sequence[str], kind: str, like: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The adapter's private copy of a table's weight or bias, and what it saved for the base model's own."""
        copy = base = None
        for module in spellings:
            is_copied = module.endswith(self._files.saved_modules) or f"{module}.original_module.{kind}" in self._unused
            for part in (*(f"{module}.{inner}" for inner in _WRAPPED), f"{module}.modules_to_save", module):
                if (saved := self._take_like(f"{part}.{kind}", like)) is None:
                    continue
                if is_copied and part in (module, f"{module}.modules_to_save"):
                    copy = saved
                else:
                    base = saved
        return copy, base

    def _take_like(self, name: str, like: Tensor) -> Tensor | None:
        if (saved := self._unused.pop(name, None)) is None:
            return None
        if saved.ndim != like.ndim or saved.shape[1:] != like.shape[1:]:
            raise ValueError(f"{self._subject} was made for another model: its {name} has shape {list(saved.shape)}")
        if len(saved) != len(like):
            raise ValueError(
                f"{self._subject} has a resized vocabulary: its {name} has {len(saved)} tokens, and the model has "
                f"{len(like)}. Serve a base model that was resized in the same way, or merge the two"
            )
        return saved.to(like.device, like.dtype)

    def _take_tokens(
        self, table: Table, is_embedding: bool, tied_to: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor] | None:
        """The ids of the table's trainable tokens, and their rows."""
        given = self._files.trained_tokens
        for module in table.spellings:
            if (rows := self._unused.pop(f"{module}.token_adapter.trainable_tokens_delta", None)) is None:
                continue
            if tied_to:
                break
            if isinstance(given, dict):
                ids = next((ids for end, ids in given.items() if module.endswith(end)), ())
            else:
                ids = given if is_embedding else ()
            vocab_size, width = table.weight.shape
            if rows.shape != (len(ids), width) or not all(0 <= token < vocab_size for token in ids):
                raise ValueError(
                    f"the trainable_token_indices of {self._subject} do not fit its {module}, or are past this "
                    f"model's vocabulary of {vocab_size} tokens"
                )
            return torch.tensor(ids), rows
        return tied_to

    def _with_lora(self, embedding: Table, weight: Tensor) -> Tensor:
        vocab_size, width = weight.shape
        down, up = self._take_pair(embedding.spellings, ("lora_embedding_A", "lora_embedding_B"), width, vocab_size)
        if not len(down):
            return weight
        return (down.T @ up.T).to(weight.device).add_(weight).to(weight.dtype)

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._files.alpha_patterns.items()
        matching = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha = next(matching, self._files.alpha)
        return float(alpha / (rank**0.5 if self._files.is_rank_stabilized else rank))


def _first(*tensors: Tensor | None) -> Tensor:
    return next(tensor for tensor in tensors if tensor is not None)


def _with_rows(weight: Tensor, tokens: tuple[Tensor, Tensor] | None) -> Tensor:
    if tokens is None:
        return weight
    ids, rows = tokens
    return weight.index_copy(0, ids.to(weight.device), rows.to(weight))


def fused_updates(taken: Sequence[Sequence[tuple[Tensor, Tensor]]]) -> list[tuple[Tensor, Tensor]]:
    """From each adapter's pair for each part of a fused matrix, its one pair for the whole. All get the same rank."""
    pairs = [(torch.cat([down for down, _ in parts]), torch.block_diag(*(up for _, up in parts))) for parts in taken]  # type: ignore[no-untyped-call]
    rank = max((len(down) for down, _ in pairs), default=0)
    rank += -rank % _RANK_STEP
    padded = [(functional.pad(a, (0, 0, 0, rank - len(a))), functional.pad(b, (0, rank - len(a)))) for a, b in pairs]
    return padded if rank else []
