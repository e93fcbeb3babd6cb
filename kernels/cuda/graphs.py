"""Replays decode steps from CUDA graphs, one for each bucket of batch sizes."""

import bisect
import logging
import weakref
from collections.abc import Callable

import torch

from continuo.configs.limits import BLOCK_SIZE
from continuo.kernels.ops import SCRATCH_BLOCKS, Batch, Forward

logger = logging.getLogger(__name__)

Replay = Callable[[], object]
Capture = Callable[[Replay], Replay]
_LARGEST_BUCKET = 512  # beyond it, a step outlasts its launches


def cuda_capture() -> Capture:
    graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(work: Replay) -> Replay:
        # The graphs never run at once, so they share their memory. A pool ends with its last graph.
        pool = next((other.pool() for other in graphs), None)
        work()  # Triton compiles, and cuBLAS sets itself up, outside the capture
        graph = torch.cuda.CUDAGraph()
        usual_stream = torch.cuda.stream(torch.cuda.current_stream())  # a failed capture does not restore it
        with usual_stream, torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            work()
        graphs.add(graph)
        return graph.replay

    return capture


def bucket_sizes(max_sequences: int) -> list[int]:
    largest = min(max_sequences, _LARGEST_BUCKET)
    return [*(size for size in (1, 2, 4, 8, *range(16, _LARGEST_BUCKET, 16)) if size < largest), largest]


class BucketedForward:
    """Runs a decode batch as the next bucket up, whose further tokens are padding. Other batches run eagerly."""

    def __init__(self, forward: Forward, capacity: Batch, capture: Capture) -> None:
        self._forward = forward  # which also keeps alive the tensors that the graphs point at
        self._sizes = bucket_sizes(capacity.sizes[1])
        _fill_decode_batch(capacity, 0)
        batches = [capacity.head(size, size, size) for size in self._sizes]
        self._logits = torch.empty_like(forward(batches[-1]))  # one for all, or each graph would hold its own

        def captured(batch: Batch) -> Replay:
            return capture(lambda: self._logits[: batch.sizes[2]].copy_(forward(batch)))

        # The largest goes first, so that the others fit in the memory that it frees.
        self._replays = [captured(batch) for batch in reversed(batches)][::-1]

    def __call__(self, batch: Batch) -> torch.Tensor:
        tokens, sequences, samples = batch.sizes
        if not tokens == sequences == samples <= self._sizes[-1]:
            return self._forward(batch)
        self._replays[bisect.bisect_left(self._sizes, tokens)]()
        return self._logits[:tokens]

    def agrees_with_eager(self, capacity: Batch) -> bool:
        """Compares a replay with an eager pass on new inputs, so that a value that was baked into a graph shows."""
        count = min(SCRATCH_BLOCKS, self._sizes[-1])
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        _fill_decode_batch(capacity, count)
        replayed = self(capacity.head(count, count, count)).float().clone()
        eager = self._forward(capacity.head(size, size, size))[:count].float()
        return torch.allclose(replayed, eager, rtol=1e-2, atol=1e-2)


def record_graphs(forward: Forward, capacity: Batch, capture: Capture) -> Forward:
    try:
        graphs = BucketedForward(forward, capacity, capture)
        if graphs.agrees_with_eager(capacity):
            return graphs
        problem = "a replay differs from an eager pass, or is not a number"
    except RuntimeError as error:
        problem = f"they could not be captured: {error}"
    logger.warning("running without CUDA graphs, which is slower, because %s", problem)
    return forward


def _fill_decode_batch(capacity: Batch, count: int) -> None:
    """Fills the batch with `count` sequences, each with a block of its own, and then padding.

    No state slot is named yet, so a pass reads and writes no state, and can be repeated.
    """
    rows = torch.arange(capacity.sizes[1], dtype=torch.int32, device=capacity.positions.device)
    capacity.token_rows[: len(rows)] = torch.where(rows < count, rows, -1)
    position = min(BLOCK_SIZE, capacity.token_ids.shape[1]) // 2 if count else 0
    capacity.positions[: len(rows)] = position
    capacity.query_starts[1:] = rows + 1
    capacity.sample_indices[: len(rows)] = rows
    capacity.token_ids[:count, position] = rows[:count] + 1
    for tables in (capacity.block_tables, *capacity.window_tables):
        tables[:count, 0] = rows[:count]
