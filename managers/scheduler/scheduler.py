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
from continuo.managers.messages import Finish, Request, Stats, TokenBatch
from continuo.managers.scheduler.block_pool import BlockPool
from continuo.managers.scheduler.drafts import confirmed
from continuo.managers.scheduler.running import RunningBatch
from continuo.managers.scheduler.sequence import Sequence, SortKey
from continuo.managers.scheduler.step import Ints, Step, StepResult

_ABORTED = Finish("abort")
NOT_A_NUMBER = Finish(
    "abort", error="no token could be sampled: the logits were not finite, or the constraints allow none"
)


class Scheduler:
    def __init__(
        self,
        num_blocks: int,
        max_num_seqs: int,
        token_budget: int,
        prefix_caching: bool = True,
        chunks: bool = True,
        short_length: int = 0,
    ) -> None:
        """Without `chunks`, a prompt runs in one step, so the budget must hold the longest."""
        self._num_blocks, self._budget = num_blocks, token_budget
        self._prefix_caching, self._chunks = prefix_caching and chunks, chunks
        self._short_length = short_length
        self.pool = BlockPool(num_blocks)
        self._rows = RunningBatch(min(max_num_seqs, token_budget))  # so that each running sequence moves in every step
        self._sequences: dict[int, Sequence] = {}
        self._waiting: list[tuple[SortKey, int]] = []  # a heap of ids; aborted ones are skipped, even if the id is back
        self._arrivals = itertools.count()
        self.report = TokenBatch()  # what has happened since `take_report`
        self._may_end = {-1}  # every live stop token, and a failure; most steps sample none of them
        self._preemptions = self._generated_tokens = self._drafted = self._accepted = 0

    @property
    def has_work(self) -> bool:
        return bool(self._sequences)

    @property
    def running(self) -> dict[int, Sequence]:
        """By row."""
        return self._rows.sequence

    def holds(self, sequence_id: int) -> bool:
        return sequence_id in self._sequences

    def has_waiting(self, priority: int) -> bool:
        """Whether any sequence of this priority, or a more urgent one, waits."""
        return any(rank[0] <= priority and sequence_id in self._sequences for rank, sequence_id in self._waiting)

    def add(self, request: Request) -> None:
        self._may_end.update(request.sampling.stop_token_ids)
        for choice in request.choices:
            sequence = Sequence(request, choice, next(self._arrivals), self._short_length)
            self._sequences[sequence.id] = sequence
            self.report.opened.append((choice, request.text))
            if len(sequence.token_ids) >= sequence.max_length and sequence.scores is None:
                self._finish(sequence, Finish("length"))
            else:
                heapq.heappush(self._waiting, (sequence.rank, sequence.id))

    def abort(self, sequence_id: int, ending: Finish = _ABORTED) -> None:
        if sequence := self._sequences.get(sequence_id):
            self._finish(sequence, ending)

    def preempt_for(self, priority: int) -> bool:
        """A more urgent priority does not wait for room. False if no less urgent sequence runs."""
        ranked = self._rows.ranked
        if is_possible := bool(ranked) and ranked[-1].rank[0] > priority:
            self._preempt(ranked[-1])
        return is_possible

    def schedule(self, in_flight: Step | None = None) -> Step | None:
        starts, backlog = self._rows.projected(in_flight)
        grown = self._grow(starts, backlog)
        admitted = self._admit(starts, backlog)
        order = self._rows.order
        rows = order[backlog[order] > 0]
        if not len(rows):
            return None
        # Each sequence gets one token, and the rest of the budget goes by rank.
        wanted = backlog[rows] - 1
        counts = 1 + np.minimum(wanted, np.maximum(self._budget - len(rows) - (wanted.cumsum() - wanted), 0))
        new_blocks = [n for s in admitted for place, block in enumerate(s.blocks) for n in (s.row, place, block)]
        new_blocks += [n for s in grown if s.row is not None for n in (s.row, len(s.blocks) - 1, s.blocks[-1])]
        return Step(
            admissions=tuple(sequence.admission(sequence.sampling) for sequence in admitted),
            new_blocks=np.array(new_blocks, np.int64).reshape(-1, 3),
            rows=rows,
            tenancies=self._rows.tenancy[rows],
            starts=starts[rows],
            counts=counts,
            samples=(counts > wanted) & (self._rows.seated_length < self._rows.release_length)[rows],
        )

    def make_room(self, row: int, count: int) -> tuple[int, list[tuple[int, int, int]]]:
        """For up to `count` drafts, from blocks that nobody needs. Returns how many fit, and the step's new blocks."""
        sequence, added = self._rows.sequence[row], []
        known, blocks = len(sequence.token_ids), sequence.blocks
        count = min(count, sequence.release_length - 1 - known)
        while len(blocks) < blocks_for(known + count) and self.pool.num_free > len(self._sequences):
            blocks.append(self.pool.take_one())
            added.append((row, len(blocks) - 1, blocks[-1]))
        self._rows.num_blocks[row] = len(blocks)
        return min(count, len(blocks) * BLOCK_SIZE - known), added

    def commit(self, step: Step, result: StepResult) -> None:
        valid = self._rows.tenancy[step.rows] == step.tenancies
        if step.drafts is not None:
            valid &= confirmed(step, result)
            self._drafted += int((step.drafts >= 0).sum())
            self._accepted += int((step.drafts[valid] >= 0).sum())
        rows, ends, samples = step.rows[valid], (step.starts + step.counts)[valid], step.samples[valid]
        np.maximum.at(self._rows.computed, rows, ends)
        np.maximum.at(self._rows.known, rows, ends + samples)
        endings = self._append(rows[samples], np.flatnonzero(valid[step.samples]), result)
        # Others may be waiting for a prompt's blocks. Generated ones are published together, on release.
        for row in rows[ends <= self._rows.seated_length[rows]].tolist():
            self._publish(self._rows.sequence[row], row)
        for row in rows[ends + 1 >= self._rows.release_length[rows]].tolist():
            sequence = self._rows.sequence[row]
            if sequence.release_length == sequence.max_length:
                endings.setdefault(row, Finish("length"))
            elif row not in endings:
                self._preempt(sequence)
                sequence.begin_hashes()
        for row, ending in endings.items():
            self._finish(self._rows.sequence[row], ending)

    def _append(self, rows: Ints, indices: Ints, result: StepResult) -> dict[int, Finish]:
        """Gives each row its token from `result`, and returns the endings that they bring about."""
        token_ids, endings = result.token_ids[indices].tolist(), {}
        if not self._may_end.isdisjoint(token_ids):
            kept = np.ones(len(rows), bool)
            for at, token_id in [pair for pair in enumerate(token_ids) if pair[1] in self._may_end]:
                row = int(rows[at])
                if kept[at] and (token_id < 0 or token_id in self._rows.sequence[row].stop_token_ids):
                    endings[row] = NOT_A_NUMBER if token_id < 0 else Finish("stop", token_id)
                    kept[at:] &= rows[at:] != row
                    kept[at] = token_id >= 0
            rows, indices = rows[kept], indices[kept]
            token_ids = result.token_ids[indices].tolist()
        report = self.report
        if result.logprobs:
            places = enumerate(indices.tolist(), start=len(report.token_ids))
            report.logprobs |= {place: result.logprobs[index] for place, index in places if index in result.logprobs}
        report.sequence_ids += self._rows.append(rows, token_ids)
        report.token_ids += token_ids
        return endings

    def take_report(self) -> TokenBatch | None:
        report, self.report = self.report, TokenBatch()
        if not (report.token_ids or report.opened or report.endings or report.cached_tokens or report.queue_seconds):
            self.report = report
            return None
        self._generated_tokens += len(report.token_ids)
        report.stats = self.stats()
        return report

    def stats(self) -> Stats:
        running, totals = (
            len(self._rows.ranked),
            (self._preemptions, self._generated_tokens, self._drafted, self._accepted),
        )
        return Stats(running, len(self._sequences) - running, self.pool.num_in_use, *totals, self._num_blocks)

    def _grow(self, starts: Ints, backlog: Ints) -> list[Sequence]:
        """Gives a block to each sequence that has filled its last, at the cost of the lowest ranked if need be."""
        rows, order, grown = self._rows, self._rows.order, []
        short = (backlog > 0) & (starts + backlog > rows.num_blocks * BLOCK_SIZE)
        needy = [rows.sequence[row] for row in order[short[order]].tolist()]
        is_tight = len(needy) > self.pool.num_free
        for sequence in needy:
            while is_tight and sequence.row is not None and not self.pool.num_free:
                self._preempt(rows.ranked[-1])
            if sequence.row is not None:
                sequence.blocks.append(self.pool.take_one())
                rows.num_blocks[sequence.row] = len(sequence.blocks)
                grown.append(sequence)
        return grown

    def _admit(self, starts: Ints, backlog: Ints) -> list[Sequence]:
        """Seats waiting sequences in rank order while the step has tokens to spare, and fills in their counts."""
        admitted: list[Sequence] = []
        deferred: list[tuple[SortKey, int]] = []
        while self._waiting and len(deferred) < len(backlog):
            rank, sequence_id = self._waiting[0]
            if (sequence := self._sequences.get(sequence_id)) is None or sequence.rank != rank:
                heapq.heappop(self._waiting)
                continue
            if (place := self._rows.count_ahead_of(sequence.rank)) == len(backlog):
                break
            ahead = self._rows.order[:place]
            if backlog[ahead].sum() + (1 if self._chunks else len(sequence.token_ids)) > self._budget:
                break
            reusable = sequence.num_skippable // BLOCK_SIZE * self._prefix_caching
            hit = self.pool.find_prefix(sequence.block_hashes(reusable)[:reusable])
            if len(hit) < reusable and self._is_being_computed(sequence, len(hit), ahead):
                deferred.append(heapq.heappop(self._waiting))
            elif blocks := self._claim(sequence, hit):
                heapq.heappop(self._waiting)
                sequence.blocks, sequence.num_published, cached = blocks, len(hit), len(hit) * BLOCK_SIZE
                if cached and not sequence.has_run:
                    self.report.cached_tokens[sequence.id] = min(cached, sequence.prompt_length)
                sequence.has_run = True
                row = self._rows.seat(sequence, cached)
                starts[row], backlog[row] = cached, min(len(sequence.token_ids), sequence.max_length - 1) - cached
                admitted.append(sequence)
            elif not self.preempt_for(sequence.rank[0]):
                break
        for entry in deferred:
            heapq.heappush(self._waiting, entry)
        return admitted

    def _is_being_computed(self, sequence: Sequence, index: int, rows: Ints) -> bool:
        """Whether one of `rows` is at work on this block. Waiting for it computes a new prefix only once."""
        at_block = (self._rows.computed[rows] // BLOCK_SIZE == index) & (
            self._rows.seated_length[rows] // BLOCK_SIZE > index
        )
        digest = sequence.block_hashes(index + 1)[index]
        return any(self._rows.sequence[row].block_hashes(index + 1)[index] == digest for row in rows[at_block].tolist())

    def _claim(self, sequence: Sequence, hit: list[int]) -> list[int] | None:
        """Room for all known tokens and the next, so that it is not preempted before it has gained one."""
        if self._rows.is_full:
            return None
        needed = blocks_for(min(len(sequence.token_ids) + 1, sequence.max_length - 1))
        return self.pool.take(hit, needed - len(hit))

    def _publish(self, sequence: Sequence, row: int) -> None:
        first, end = sequence.num_published, int(self._rows.computed[row]) // BLOCK_SIZE
        if self._prefix_caching and end > first:
            self.pool.publish(sequence.blocks[first:end], sequence.block_hashes(end)[first:end])
            sequence.num_published = end

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._preemptions += 1
        heapq.heappush(self._waiting, (sequence.rank, sequence.id))

    def _finish(self, sequence: Sequence, ending: Finish) -> None:
        self._release(sequence)
        del self._sequences[sequence.id]
        self.report.endings[sequence.id] = ending
        if not self._sequences:
            self._waiting.clear()
            self._may_end = {-1}

    def _release(self, sequence: Sequence) -> None:
        if sequence.row is not None:
            self._publish(sequence, sequence.row)
            self._rows.vacate(sequence.row)
            self.pool.release(sequence.blocks)
            sequence.blocks = []
