"""The op interface. A model is written once against it, and each back end implements it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from continuo.configs.model import Activation, Attention
from continuo.kernels.quantize import Weight
from continuo.kernels.sampling import SamplingTables

Matrix = TypeVar("Matrix")
SCRATCH_BLOCKS = 3  # `record` may write to this many of a cache's first blocks


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's inputs, all int32. Each sequence keeps a fixed row of the two tables while it runs.

    Past the end of a batch with one token a sequence, the buffers hold more such sequences, with the row -1.
    A back end may run those as padding, and must write nothing for them.
    Neighbouring sequences may have the same row, and then the second goes on where the first ends.
    """

    token_rows: Tensor  # [tokens] the row that each token belongs to
    positions: Tensor  # [tokens] its place in that row
    query_starts: Tensor  # [sequences + 1] where each sequence's consecutive tokens start
    sample_indices: Tensor  # [samples] the tokens whose logits are wanted
    token_ids: Tensor  # [rows, max_model_len]
    block_tables: Tensor  # [rows, blocks] the KV blocks that hold each row, in order

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.positions.shape[0], self.query_starts.shape[0] - 1, self.sample_indices.shape[0]

    def head(self, tokens: int, sequences: int, samples: int) -> "Batch":
        """Returns a smaller batch over the same memory."""
        return Batch(
            self.token_rows[:tokens],
            self.positions[:tokens],
            self.query_starts[: sequences + 1],
            self.sample_indices[:samples],
            self.token_ids,
            self.block_tables,
        )


@dataclass(frozen=True, slots=True)
class KVCache:
    """One layer's keys and values. The layout inside a block is the back end's own."""

    data: Tensor  # [blocks, ...]
    num_kv_heads: int
    head_dim: int


class PlainMatrix(NamedTuple):
    """A weight in the layout that it comes in, for back ends that multiply it so."""

    weight: Tensor
    bias: Tensor | None


class MatrixGroup(NamedTuple, Generic[Matrix]):
    """Matrices of one shape, among which each token chooses: experts, or adapters."""

    matrices: tuple[Matrix, ...]  # a back end may join them into one
    size: int


class Norm(NamedTuple):
    """An RMS norm, or with a bias a layer norm."""

    weight: Tensor
    eps: float
    bias: Tensor | None = None


class QKNorm(NamedTuple):
    """An RMS norm of each query head and each key head, before they are rotated."""

    weights: Tensor  # the queries', then the keys'
    eps: float


Forward = Callable[[Batch], Tensor]
HostWork = Callable[[Tensor, Tensor], object]  # reads the first, and fills the second
AllGather = Callable[[Tensor], Tensor]


class Ops(Protocol[Matrix]):
    """The ops of one back end. Activations are contiguous [rows, width] tensors, and `Matrix` is a packed weight."""

    device: torch.device
    dtype: torch.dtype  # of what goes into a matrix product
    name: str

    def pack_matrix(self, parts: Sequence[Weight], bias: Tensor | None = None, bits: int | None = None) -> Matrix:
        """Joins [outputs, inputs] weights into one matrix, at the width they come in or quantised to `bits`.

        If one part is quantised already then all are, `bits` is 4, and their levels are kept.
        """

    def pack_group(self, members: Sequence[Sequence[Weight]], bits: int | None = None) -> MatrixGroup[Matrix]:
        """Packs each member as `pack_matrix` does, for `grouped_mlp`."""

    def pack_vector(self, weight: Tensor) -> Tensor:
        """Returns a float32 copy on the device, of any shape."""

    def new_kv_cache(self, num_blocks: int, num_kv_heads: int, head_dim: int) -> KVCache:
        """Allocates one layer's cache."""

    def embed(self, table: Matrix, batch: Batch, scale: float = 1.0) -> Tensor:
        """Returns each token's row of the table, times `scale`, in float32."""

    def gather_rows(self, table: Tensor, indices: Tensor, into: Tensor | None = None) -> Tensor:
        """Returns a float32 table's row for each token. A negative index keeps the row of `into`, or gives zeros."""

    def linear(self, x: Tensor, matrix: Matrix, activation: Activation | None = None) -> Tensor:
        """Multiplies `x` by the matrix. Any activation is applied to `x` first, with the same bits as `activate`."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """Applies the activation. For a gated one, a row holds the gates and then the values that they multiply."""

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm, scale: float = 1.0) -> Tensor:
        """Adds `scale` times `update` to `residual` in place, and returns the sum, normalised."""

    def topk_router(self, logits: Tensor, count: int, renormalizes: bool) -> Tensor:
        """Picks the likeliest experts. Returns float32 [rows, 2 * count]: pairs of an index and its softmax weight."""

    def grouped_mlp(
        self,
        x: Tensor,
        choices: Tensor,
        matrices: tuple[MatrixGroup[Matrix], MatrixGroup[Matrix]],
        activation: Activation | None = None,
        into: Tensor | None = None,
        all_gather: AllGather | None = None,
    ) -> Tensor:
        """Returns each row's weighted sum of second(activation(first(x))) over its choices, added to any `into`.

        `choices` is as `topk_router` gives it. A choice of weight 0 is skipped, and only chosen matrices are read.
        `all_gather` widens the first products' results, which it gets as [rows, choices * outputs], in no set order.
        """

    def on_host(self, x: Tensor, width: int, work: HostWork) -> Tensor:
        """Runs torch code, such as a collective, that fills [len(x), width]. `work` must not wait for a GPU."""

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        """Replaces `x` with cap * tanh(x / cap), in place."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        rope: Tensor,
        cache: KVCache,
        batch: Batch,
        norm: QKNorm | None = None,
        rope_rows: Tensor | None = None,
    ) -> None:
        """Rotates the queries in place, and stores the rotated keys and the values.

        `rope` is float32 [positions, head_dim]: each position's cosines and then its sines. A token takes the row
        that `rope_rows` gives it, or else the row of its position.
        """

    def attention(self, qkv: Tensor, cache: KVCache, batch: Batch, kind: Attention) -> Tensor:
        """Attends over the cache with the queries in `qkv`."""

    def select_sampled(self, x: Tensor, batch: Batch) -> Tensor:
        """Keeps the rows in `batch.sample_indices`."""

    def sample(self, logits: Tensor, tables: SamplingTables, batch: Batch) -> Tensor:
        """Appends a token to each sampled row of `batch.token_ids`; returns `SAMPLE` records as int32."""

    def progress(self) -> int:
        """Returns a count that rises during a forward pass, so that another thread can tell a long step from a hang."""

    def record(self, forward: Forward, capacity: Batch) -> Forward:
        """Returns a faster `forward`, for any `capacity.head(...)`. Its result lasts until the next call."""


def run_at_once(x: Tensor, width: int, work: HostWork) -> Tensor:
    """Implements `Ops.on_host` where nothing is being recorded or torch's own work is recorded too."""
    out = x.new_empty(len(x), width)
    if len(x):
        work(x, out)
    return out


def query_heads(qkv: Tensor, cache: KVCache) -> int:
    return qkv.shape[1] // cache.head_dim - 2 * cache.num_kv_heads
