"""Continuous batching over a paged KV cache.

There is no prefill or decode phase. Each sequence's count of computed tokens catches up with its
known tokens, under one budget a step; when it has, the step samples another. A cache hit is a head
start, and preemption gives up the count and the blocks but keeps the tokens.

`schedule` hands out rows and blocks and returns a step. Only `commit` moves the counts. One step may
be scheduled while another is in flight, and steps are committed in order. What a step computed for a
sequence that has since left its row is ignored.
"""

import heapq
import itertools

import numpy as np

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.managers.messages import Ending, Request, Stats, TokenBatch
from continuo.managers.scheduler.blocks import BlockPool
from continuo.managers.scheduler.rows import Rows
from continuo.managers.scheduler.sequence import Rank, Sequence
from continuo.managers.scheduler.step import Admission, Ints, Step, StepResult

_NOT_A_NUMBER = Ending("abort", error="no token could be sampled: the model's logits were not finite, or all banned")


class Scheduler:
    def __init__(self, num_blocks: int, max_num_seqs: int, token_budget: int, prefix_caching: bool = True) -> None:
        self._budget = token_budget
        self._prefix_caching = prefix_caching
        self._pool = BlockPool(num_blocks)
        self._rows = Rows(min(max_num_seqs, token_budget))  # so that each running sequence moves in every step
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[tuple[Rank, int]] = []  # a heap of ids; those that were aborted are skipped
        self._arrivals = itertools.count()
        self._report = TokenBatch()
        self._preemptions = 0
        self._generated_tokens = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    def add(self, request: Request) -> None:
        for choice in request.choices:
            sequence = self._sequences[choice.sequence_id] = Sequence(request, choice, next(self._arrivals))
            self._report.opened.append((choice, request.text))
            if len(sequence.token_ids) >= sequence.max_length:
                self._finish(sequence, Ending("length"))
            else:
                heapq.heappush(self._waiting, (sequence.rank, sequence.id))

    def abort(self, sequence_id: int) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._finish(sequence, Ending("abort"))

    def schedule(self, in_flight: Step | None = None) -> Step | None:
        grown = self._grow(*self._rows.projected(in_flight))
        starts, backlog = self._rows.projected(in_flight)
        admitted = self._admit(starts, backlog)
        rows = self._rows.order[backlog[self._rows.order] > 0]
        if not len(rows):
            return None
        # Each sequence gets one token, and the rest of the budget goes by rank.
        wanted = backlog[rows] - 1
        counts = 1 + np.minimum(wanted, np.maximum(self._budget - len(rows) - (wanted.cumsum() - wanted), 0))
        new_blocks = [(s.row, place, block) for s in admitted for place, block in enumerate(s.blocks)]
        new_blocks += [(s.row, len(s.blocks) - 1, s.blocks[-1]) for s in grown if s.row is not None]
        return Step(
            admissions=tuple(map(_admission, admitted)),
            new_blocks=np.array(new_blocks, np.int64).reshape(-1, 3),
            rows=rows,
            tenancies=self._rows.tenancy[rows],
            starts=starts[rows],
            counts=counts,
            samples=counts > wanted,
        )

    def commit(self, step: Step, result: StepResult) -> None:
        live = self._rows.tenancy[step.rows] == step.tenancies
        rows, starts, ends = step.rows[live], step.starts[live], (step.starts + step.counts)[live]
        self._rows.computed[rows] = ends
        self._rows.known[rows] += step.samples[live]
        if self._prefix_caching:
            self._publish(rows, starts // BLOCK_SIZE, ends // BLOCK_SIZE)
        report, seated = self._report, self._rows.sequence
        sampled = zip(step.rows[step.samples].tolist(), live[step.samples].tolist(), result.token_ids, strict=True)
        for index, (row, is_live, token_id) in enumerate(sampled):
            if not is_live:
                continue
            sequence = seated[row]
            if token_id < 0:
                self._finish(sequence, _NOT_A_NUMBER)
                continue
            if sequence.num_cached_tokens and len(sequence.token_ids) == sequence.prompt_length:
                report.cached_tokens[sequence.id] = sequence.num_cached_tokens
            sequence.token_ids.append(token_id)
            report.sequence_ids.append(sequence.id)
            report.token_ids.append(token_id)
            if index in result.logprobs:
                report.logprobs[sequence.id] = result.logprobs[index]
            if token_id in sequence.stop_token_ids:
                self._finish(sequence, Ending("stop", token_id))
            elif len(sequence.token_ids) >= sequence.max_length:
                self._finish(sequence, Ending("length"))

    def take_report(self) -> TokenBatch | None:
        """What has happened since the last call. Call it after each commit: a report has one token a sequence."""
        report, self._report = self._report, TokenBatch()
        if not (report.opened or report.token_ids or report.endings):
            return None
        self._generated_tokens += len(report.token_ids)
        running = len(self._rows.ranked)
        waiting = len(self._sequences) - running
        report.stats = Stats(running, waiting, self._pool.num_in_use, self._preemptions, self._generated_tokens)
        return report

    def _grow(self, starts: Ints, backlog: Ints) -> list[Sequence]:
        """Gives a block to each sequence that has filled its last, at the cost of the lowest ranked if need be."""
        rows, grown = self._rows, []
        short = (backlog > 0) & (starts + backlog > rows.num_blocks * BLOCK_SIZE)
        for sequence in [rows.sequence[row] for row in rows.order[short[rows.order]].tolist()]:
            while sequence.row is not None:
                if block := self._pool.take([], 1):
                    sequence.blocks += block
                    rows.num_blocks[sequence.row] += 1
                    grown.append(sequence)
                    break
                self._preempt(rows.ranked[-1])
        return grown

    def _admit(self, starts: Ints, backlog: Ints) -> list[Sequence]:
        """Seats waiting sequences in rank order while the step has tokens to spare, and fills in their counts."""
        admitted: list[Sequence] = []
        deferred: list[tuple[Rank, int]] = []
        while self._waiting and len(deferred) < len(backlog):
            if (sequence := self._sequences.get(self._waiting[0][1])) is None:
                heapq.heappop(self._waiting)
                continue
            ahead = self._rows.order[: self._rows.count_ahead_of(sequence.rank)]
            if len(ahead) == len(backlog) or backlog[ahead].sum() >= self._budget:
                break
            hit = self._pool.find_prefix(map(sequence.block_hash, range(self._reusable_blocks(sequence))))
            if self._is_being_computed(sequence, len(hit), ahead):
                deferred.append(heapq.heappop(self._waiting))
            elif blocks := self._claim(sequence, hit):
                heapq.heappop(self._waiting)
                sequence.blocks, cached = blocks, len(hit) * BLOCK_SIZE
                if sequence.num_cached_tokens is None:
                    sequence.num_cached_tokens = cached
                row = self._rows.seat(sequence, cached)
                starts[row], backlog[row] = cached, len(sequence.token_ids) - cached
                admitted.append(sequence)
            elif self._rows.ranked and self._rows.ranked[-1].rank[0] > sequence.rank[0]:
                self._preempt(self._rows.ranked[-1])  # a more urgent priority does not wait for room
            else:
                break
        for entry in deferred:
            heapq.heappush(self._waiting, entry)
        return admitted

    def _reusable_blocks(self, sequence: Sequence) -> int:
        """The last token is always computed, for its logits."""
        return (len(sequence.token_ids) - 1) // BLOCK_SIZE if self._prefix_caching else 0

    def _is_being_computed(self, sequence: Sequence, index: int, rows: Ints) -> bool:
        """Whether one of `rows` is at work on this block. Waiting for it computes a new prefix only once."""
        if index >= self._reusable_blocks(sequence):
            return False
        at_block = (self._rows.computed[rows] // BLOCK_SIZE == index) & (self._rows.known[rows] // BLOCK_SIZE > index)
        digest = sequence.block_hash(index)
        return any(self._rows.sequence[row].block_hash(index) == digest for row in rows[at_block].tolist())

    def _claim(self, sequence: Sequence, hit: list[int]) -> list[int] | None:
        """Room for all known tokens and the next, so that it is not preempted before it has gained one."""
        if self._rows.is_full:
            return None
        needed = blocks_for(min(len(sequence.token_ids) + 1, sequence.max_length - 1))
        return self._pool.take(hit, needed - len(hit))

    def _publish(self, rows: Ints, first_blocks: Ints, end_blocks: Ints) -> None:
        for i in np.flatnonzero(end_blocks > first_blocks).tolist():
            sequence = self._rows.sequence[int(rows[i])]
            for index in range(first_blocks[i], end_blocks[i]):
                self._pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._preemptions += 1
        heapq.heappush(self._waiting, (sequence.rank, sequence.id))

    def _finish(self, sequence: Sequence, ending: Ending) -> None:
        self._release(sequence)
        del self._sequences[sequence.id]
        self._report.endings[sequence.id] = ending
        if not self._sequences:
            self._waiting.clear()

    def _release(self, sequence: Sequence) -> None:
        if sequence.row is not None:
            self._rows.vacate(sequence.row)
            self._pool.release(sequence.blocks)
            sequence.blocks = []


def _admission(sequence: Sequence) -> Admission:
    assert sequence.row is not None
    token_ids = np.array(sequence.token_ids, np.int32)
    return Admission(sequence.row, token_ids, sequence.prompt_length, sequence.choice_index, sequence.sampling)
