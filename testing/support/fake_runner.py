"""A runner with no model, which checks what every KV slot holds."""

from collections import defaultdict

import numpy as np

from continuo.configs.limits import BLOCK_SIZE, blocks_for
from continuo.engine.worker.pending import PendingRequests
from continuo.engine.worker.step_loop import StepLoop
from continuo.managers.scheduler.prompt_logprobs import PromptLogprobs
from continuo.managers.scheduler.step import StepResult
from continuo.managers.structured.masker import GrammarMasker

STOP = 0


def next_token(tokens, seed, choice):
    return hash((tuple(tokens), seed, choice)) % 40


def plain_worker(scheduler, runner, overlap, speculator=None, max_samples=256):
    """Returns a step loop that takes no grammar."""
    pending = PendingRequests(scheduler, GrammarMasker(scheduler, 1 << 18, None), None)
    return StepLoop(scheduler, pending, PromptLogprobs(scheduler, max_samples), runner, overlap, speculator)


class FakeRunner:
    """A slot holds a digest of the whole prefix that it was computed from."""

    def __init__(self, max_num_seqs, budget):
        self.max_num_seqs = max_num_seqs
        self.budget = budget
        self.rows = {}
        self.blocks = defaultdict(lambda: [None] * BLOCK_SIZE)
        self.computed = 0

    def forward(self, step):
        counts = step.counts.tolist()
        assert min(counts) > 0
        assert sum(counts) <= self.budget
        assert len(set(step.rows.tolist())) <= self.max_num_seqs
        return None, self.run(step)

    def sample(self, step, batch, result, masks):
        return lambda: result

    def run(self, step):
        for admission in step.admissions:
            self.rows[admission.row] = FakeRow(admission)
        for row, index, block in step.new_blocks.tolist():
            self.rows[row].block_table[index] = block
        rows = [self.rows[row] for row in step.rows.tolist()]
        drafts = [-1] * len(rows) if step.drafts is None else step.drafts.tolist()
        entries = list(zip(rows, step.starts.tolist(), step.counts.tolist(), drafts, strict=True))
        # Reads come first: only a draft may rely on this very step's writes.
        for row, start, _, draft in entries:
            if draft < 0:
                assert self.read(row, start) == row.digests[:start]
        written = [row.slot(position) for row, start, count, _ in entries for position in range(start, start + count)]
        assert len(set(written)) == len(written)
        self.computed += len(written)
        sampled = []
        wrong = set()
        for (row, start, count, draft), samples in zip(entries, step.samples.tolist(), strict=True):
            if draft >= 0 and (row in wrong or row.tokens[start] != draft):
                wrong.add(row)
                self.write(row, start, "computed from a wrong draft")
                sampled.append(STOP)
                continue
            for position in range(start, start + count):
                self.write(row, position, row.digests[position])
            assert samples == (start + count == len(row.tokens))
            if samples:
                sampled.append(next_token(row.tokens, row.admission.sampling.seed, row.admission.choice_index))
                row.append(sampled[-1])
        return StepResult(np.array(sampled, np.int32))

    def read(self, row, length):
        slots = []
        for index in range(blocks_for(length)):
            slots += self.blocks[row.block_table[index]]
        return slots[:length]

    def write(self, row, position, value):
        block, offset = row.slot(position)
        self.blocks[block][offset] = value


class FakeRow:
    def __init__(self, admission):
        self.admission = admission
        self.block_table = {}
        self.tokens = []
        self.digests = []  # of each prefix of the tokens
        for token in admission.token_ids.tolist():
            self.append(token)

    def append(self, token):
        self.digests.append(hash((self.digests[-1] if self.digests else 0, token)))
        self.tokens.append(token)

    def slot(self, position):
        return self.block_table[position // BLOCK_SIZE], position % BLOCK_SIZE
