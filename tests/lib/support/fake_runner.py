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
    """A slot holds a digest of the whole prefix that it was computed from."""

    def __init__(self, max_num_seqs, budget):
        self.max_num_seqs = max_num_seqs
        self.budget = budget
        self.admitted = {}
        self.tokens = {}
        self.tables = defaultdict(dict)
        self.slots = {}
        self.computed = 0

    def forward(self, step):
        assert 0 < step.counts.min() <= step.counts.sum() <= self.budget
        assert len(set(step.rows.tolist())) <= self.max_num_seqs
        return None, self.run(step)

    def sample(self, step, batch, result, masks):
        return lambda: result

    def run(self, step):
        for admission in step.admissions:
            self.admitted[admission.row] = admission
            self.tokens[admission.row] = admission.token_ids.tolist()
            self.tables[admission.row].clear()
        for row, index, block in step.new_blocks.tolist():
            self.tables[row][index] = block
        work = list(zip(step.rows.tolist(), step.starts.tolist(), step.counts.tolist(), strict=True))
        drafts = [-1] * len(work) if step.drafts is None else step.drafts.tolist()
        # Reads come first: only a draft may rely on this very step's writes.
        for row, start, _ in [entry for entry, draft in zip(work, drafts, strict=True) if draft < 0]:
            assert [self.slots[self.slot(row, p)] for p in range(start)] == self.digests(row, start)
        written = [self.slot(row, p) for row, start, count in work for p in range(start, start + count)]
        assert len(set(written)) == len(written)
        self.computed += len(written)
        sampled = []
        wrong = set()
        for (row, start, count), samples, draft in zip(work, step.samples, drafts, strict=True):
            tokens = self.tokens[row]
            if draft >= 0 and (row in wrong or tokens[start] != draft):
                wrong.add(row)
                self.slots[self.slot(row, start)] = "computed from a wrong draft"
                sampled.append(STOP)
                continue
            digests = self.digests(row, start + count)
            self.slots |= {self.slot(row, p): digests[p] for p in range(start, start + count)}
            assert samples == (start + count == len(tokens))
            if samples:
                admission = self.admitted[row]
                sampled.append(next_token(tokens, admission.sampling.seed, admission.choice_index))
                tokens.append(sampled[-1])
        return StepResult(np.array(sampled, np.int32))

    def slot(self, row, position):
        return self.tables[row][position // BLOCK_SIZE], position % BLOCK_SIZE

    def digests(self, row, length):
        digests = [0]
        for token in self.tokens[row][:length]:
            digests.append(hash((digests[-1], token)))
        return digests[1:]
