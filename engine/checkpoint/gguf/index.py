"""The index of a GGUF model: where its tensors lie, and how each of transformers' weights is made from them.

It is written once, as the model is found, so that no worker parses the file.
"""

import math
import os
from pathlib import Path
from typing import Literal

import msgspec

from continuo.configs.files import read_text

INDEX_FILE = "gguf.index.json"
ANY_EXPERT = "*"  # in a weight's name, in place of an expert's number
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# These are held in the layouts of the same names.
KEPT_TYPES = frozenset({
    "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K",
    "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4",
})  # fmt: skip

# (a, b, c) views a sequence as [-1, a, b, c], and exchanges the axes a and b.
Swap = tuple[int, int, int]


class StoredTensor(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A tensor in a file. It is read by rows, and a vector's rows are its elements."""

    shard: int
    offset: int
    type: str
    shape: tuple[int, ...]  # outermost first, as torch has it
    block_size: int  # in weights
    block_bytes: int
    is_stack: bool = False  # its first axis counts experts
    is_widened: bool = False
    scale: str | None = None  # the tensor with NVFP4's factor for this one, or for each of its experts

    @property
    def count(self) -> int:
        return self.shape[0] if self.is_stack else 1

    @property
    def num_rows(self) -> int:
        return self.shape[self.is_stack]

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[self.is_stack + 1 :])

    @property
    def row_bytes(self) -> int:
        return self.row_size // self.block_size * self.block_bytes

    @property
    def num_weights(self) -> int:
        return math.prod(self.shape)

    @property
    def num_bytes(self) -> int:
        return self.num_weights // self.block_size * self.block_bytes


class Rows(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run of a tensor's rows. Of a stack, each expert has these."""

    tensor: str
    start: int
    stop: int
    swap: Swap | None = None

    def __len__(self) -> int:
        return self.stop - self.start

    def cut(self, start: int, stop: int, swap: Swap | None = None) -> "Rows":
        return Rows(self.tensor, self.start + start, self.start + stop, swap)


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    """One of transformers' weights: runs of rows, one after another."""

    parts: tuple[Rows, ...]
    swap: Swap | None = None  # of all the rows
    column_swap: Swap | None = None
    stored_as: Literal["itself", "plus_one", "minus_exp"] = "itself"


class Index(msgspec.Struct, frozen=True, kw_only=True):
    shards: tuple[bytes, ...]  # the files' names, which need not be valid Unicode
    tensors: dict[str, StoredTensor]
    recipes: dict[str, Recipe]
    repeats_key_heads: bool = False  # see `weight_recipes.repeats_key_heads`

    def path_in(self, folder: Path, shard: int = 0) -> Path:
        return folder / os.fsdecode(self.shards[shard])

    def loaded_size(self) -> tuple[int, int]:
        """Returns the bytes of the weights that stay quantised, and the number of those that load as floats."""
        kept_bytes = 0
        num_floats = 0
        for part in (part for recipe in self.recipes.values() for part in recipe.parts):
            tensor = self.tensors[part.tensor]
            if tensor.type in FLOAT_TYPES or tensor.is_widened:
                num_floats += tensor.count * len(part) * tensor.row_size
            else:
                kept_bytes += tensor.count * len(part) * tensor.row_bytes
        return kept_bytes, num_floats

    def widening(self) -> str | None:
        """Says what the widened tensors cost, if there are any."""
        widened = [tensor for tensor in self.tensors.values() if tensor.is_widened]
        if not widened:
            return None
        types = ", ".join(sorted({tensor.type for tensor in widened}))
        loaded_mib = sum(2 * tensor.num_weights for tensor in widened) / 2**20
        stored_mib = sum(tensor.num_bytes for tensor in widened) / 2**20
        return (
            f"has {len(widened)} tensors in {types}, which are widened to 16 bits: "
            f"they take {loaded_mib:.1f} MiB of memory in place of {stored_mib:.1f} MiB"
        )


def read_index(folder: Path) -> Index | None:
    """Returns the index in a folder of pinned files, if they are a GGUF model's."""
    path = folder / INDEX_FILE
    return msgspec.json.decode(read_text(path), type=Index) if path.is_file() else None
