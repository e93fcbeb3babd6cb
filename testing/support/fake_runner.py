"""A runner with no model, which checks what every KV slot holds."""

from collections import defaultdict

import numpy as np

from continuo.configs.limits import BLOCK_SIZE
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
    """A slot holds a digest of the whole prefix that it was computed from, and so does a state."""

    def __init__(self, max_num_seqs, budget, windows=()):
        self.windows = [0, *windows]  # of each cache group that has block tables
        self.states = {}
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

    def beside_next_pass(self, work):
        return work

    def sample(self, step, batch, result, masks):
        return lambda: result

    def run(self, step):
        for admission in step.admissions:
            self.rows[admission.row] = FakeRow(admission)
        for group, row, index, block in step.new_blocks.tolist():
            self.rows[row].block_tables[group, index] = block
        rows = [self.rows[row] for row in step.rows.tolist()]
        drafts = [-1] * len(rows) if step.drafts is None else step.drafts.tolist()
        entries = list(zip(rows, step.starts.tolist(), step.counts.tolist(), drafts, strict=True))
        # Reads come first: only a draft may rely on this very step's writes.
        for group, window in enumerate(self.windows):
            written = [row.slot(group, at) for row, start, count, _ in entries for at in range(start, start + count)]
            assert len(set(written)) == len(written)
            for row, start, _, draft in entries:
                first = max(start + 1 - window, 0) if window else 0
                slots = [row.slot(group, position) for position in range(first, start if draft < 0 else 0)]
                assert [self.blocks[block][offset] for block, offset in slots] == row.digests[
                    first : first + len(slots)
                ]
                assert set(written).isdisjoint(slots)
        self.computed += len(written)
        self.digests = []  # of each token in this step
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
        if step.state_slots is not None:
            self.run_states(step, entries)
        return StepResult(np.array(sampled, np.int32))

    def run_states(self, step, entries):
        slots = step.state_slots.tolist()
        written = [slot for _, *writes in slots for slot in writes if slot >= 0]
        assert len(set(written)) == len(written)
        token = 0
        for row, start, count, draft in entries:
            if draft < 0:
                read = slots[token][0]
                assert self.states.get(read) == (row.digests[start - 1] if start else None)
                assert read == slots[token + count - 1][1] or read not in written  # only its own may be overwritten
            token += count
        for (_, *writes), digest in zip(slots, self.digests, strict=True):
            self.states |= {slot: digest for slot in writes if slot >= 0}

    def write(self, row, position, value):
        self.digests.append(value)
        for group in range(len(self.windows)):
            block, offset = row.slot(group, position)
            self.blocks[block][offset] = value


class FakeRow:
    def __init__(self, admission):
        self.admission = admission
        self.block_tables = {}
        self.tokens = []
        self.digests = []  # of each prefix of the tokens
        for token in admission.token_ids.tolist():
            self.append(token)

    def append(self, token):
        self.digests.append(hash((self.digests[-1] if self.digests else 0, token)))
        self.tokens.append(token)

    def slot(self, group, position):
        return (group, self.block_tables[group, position // BLOCK_SIZE]), position % BLOCK_SIZE
