"""The scheduler against a fake runner, which checks what every KV slot holds."""

from collections import defaultdict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuo.configs.limits import blocks_for
from continuo.managers.messages import Choice, Request, Sampling
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.speculation.speculator import Speculator
from support.fake_runner import STOP, FakeRunner, next_token, plain_worker


def expected_output(request, choice):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.sampling.max_tokens):
        tokens.append(next_token(tokens, request.sampling.seed, choice.index))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


class Guesser:
    """Drafts the right token, except at every `period`th position."""

    token_cost = 0.0

    def __init__(self, period):
        self.period = period

    def can_propose(self, sequence):
        return len(sequence.token_ids) % 7 > 0

    def num_unprocessed_tokens(self, sequence):
        return 0

    def propose(self, wanted):
        return [self.guess(sequence, count) for sequence, count in wanted]

    def guess(self, sequence, count):
        tokens = sequence.token_ids.tolist()
        for _ in range(count):
            tokens.append(
                next_token(tokens, sequence.sampling.seed, sequence.choice_index) + (len(tokens) % self.period == 0)
            )
        return tokens[-count:]


class Harness:
    def __init__(self, num_blocks=64, seats=8, budget=256, caching=True, overlap=False, wrong_every=None):
        self.scheduler, self.runner = Scheduler(num_blocks, seats, budget, caching), FakeRunner(seats, budget)
        speculator = wrong_every and Speculator(self.scheduler, Guesser(wrong_every), 20, min(budget, 40), budget)
        self.worker = plain_worker(self.scheduler, self.runner, overlap, speculator, 2 * seats + 40 * bool(speculator))
        self.outputs, self.endings, self.cached = defaultdict(list), {}, defaultdict(int)
        self.stats, self.next_id = None, 0

    def add(self, prompt, max_tokens=4, n=1, stop=(), **fields):
        choices = [Choice(self.next_id + i, i) for i in range(n)]
        self.next_id += n
        sampling = Sampling(seed=7, max_tokens=max_tokens, stop_token_ids=stop)
        request = Request(prompt_token_ids=list(prompt), choices=choices, sampling=sampling, **fields)
        self.scheduler.add(request)
        return request

    def step(self):
        if report := self.worker.step():
            for sequence_id, token_id in zip(report.sequence_ids, report.token_ids, strict=True):
                assert sequence_id not in self.endings
                self.outputs[sequence_id].append(token_id)
            assert not report.endings.keys() & self.endings.keys()
            self.endings |= report.endings
            self.cached |= report.cached_tokens
            self.stats = report.stats

    def finish(self):
        for _ in range(20_000):
            self.step()
            if not self.scheduler.has_work:
                assert (self.stats.running, self.stats.waiting, self.stats.blocks_in_use) == (0, 0, 0)
                return
        pytest.fail("the scheduler makes no progress")

    def hit(self, prompt, **fields):
        request = self.add(prompt, max_tokens=1, **fields)
        self.finish()
        return self.cached[request.choices[0].sequence_id]


LONGEST = 96
new_requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            lambda family, shared, own: [family] * shared + own,
            st.integers(1, 2),
            st.sampled_from([0, 15, 16, 31, 32, 47]),
            st.lists(st.integers(1, 2), min_size=1, max_size=9),
        ),
        "max_tokens": st.integers(0, 40),
        "n": st.integers(1, 3),
        "stop": st.sampled_from([(), (STOP,)]),
        "priority": st.integers(-1, 1),
        "cache_salt": st.sampled_from(["", "", "tenant"]),
    }
)


@settings(max_examples=300)
@given(
    events=st.lists(
        st.tuples(new_requests, st.integers(0, 12), st.none() | st.integers(0, 30)), min_size=1, max_size=10
    ),
    spare_blocks=st.sampled_from([0, 1, 4, 50]),
    seats=st.integers(1, 8),
    budget=st.sampled_from([1, 5, 16, 33, 256]),
    caching=st.booleans(),
    overlap=st.booleans(),
    wrong_every=st.sampled_from([None, None, 1, 3, 11, 1000]),
)
def test_every_mix_gives_the_same_tokens_and_leaks_nothing(
    events, spare_blocks, seats, budget, caching, overlap, wrong_every
):
    harness = Harness(blocks_for(LONGEST) + spare_blocks, seats, budget, caching, overlap, wrong_every)
    requests, aborted = [], set()
    for fields, steps, victim in events:
        requests.append(harness.add(**fields))
        for _ in range(steps):
            harness.step()
        if victim is not None:
            harness.scheduler.abort(victim)
            aborted.add(victim)
    harness.finish()
    for request in requests:
        for choice in request.choices:
            expected, output = expected_output(request, choice), harness.outputs[choice.sequence_id]
            if harness.endings[choice.sequence_id].reason == "abort":
                assert choice.sequence_id in aborted
                expected = expected[: len(output)]
            assert output == expected


def test_a_hit_covers_whole_blocks_and_never_the_last_token():
    harness = Harness()
    assert harness.hit(range(48)) == 0
    assert harness.hit(range(48)) == 32
    assert harness.hit(range(49)) == 48
    assert harness.hit([*range(20), 99, *range(21, 49)]) == 16
    assert harness.hit(range(49), cache_salt="other") == 0


def test_generated_tokens_are_cached_for_the_next_turn():
    harness = Harness()
    harness.add(range(10), max_tokens=30)
    harness.finish()
    assert harness.hit([*range(10), *harness.outputs[0], 5]) == 32


def test_caching_can_be_turned_off():
    harness = Harness(caching=False)
    assert [harness.hit(range(48)), harness.hit(range(48))] == [0, 0]


def test_eviction_takes_the_least_recently_used_and_ends_first():
    harness = Harness(num_blocks=6)
    first, second = [1] * 33, [2] * 33
    for prompt in (first, second, first, [3] * 33):
        harness.hit(prompt)
    assert harness.hit(first) == 32
    assert harness.hit(second) == 16


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [24, 512])
def test_a_new_prefix_is_computed_once(budget, overlap):
    harness = Harness(budget=budget, overlap=overlap)
    for own in range(6):
        harness.add([*range(64), own], max_tokens=1)
    harness.finish()
    assert harness.runner.computed == 64 + 6


def test_an_aborted_prefill_leaves_only_written_blocks():
    harness = Harness(budget=40)
    harness.add(range(200))
    harness.step()
    harness.scheduler.abort(0)
    assert harness.hit(range(200)) == 32
    assert harness.endings[0].reason == "abort"


def test_running_streams_move_while_a_long_prompt_is_read():
    harness = Harness(budget=16)
    harness.add([1], max_tokens=50)
    harness.step()
    harness.add(range(300), priority=-1)
    for _ in range(10):
        harness.step()
    assert (len(harness.outputs[0]), harness.outputs[1]) == (11, [])


def test_the_oldest_advances_in_every_step_under_pressure():
    harness = Harness(num_blocks=8)
    for first in range(5):
        harness.add([first] * 10, max_tokens=80)
    for step in range(1, 81):
        harness.step()
        assert len(harness.outputs[0]) == step
    harness.finish()
    assert harness.stats.preemptions > 0


def test_a_lower_priority_value_runs_first():
    harness = Harness(seats=1)
    for priority in (2, 0, 1, 0):
        harness.add([1, 2], priority=priority)
    harness.finish()
    assert list(harness.endings) == [1, 3, 2, 0]


@pytest.mark.parametrize("scarce", [{"seats": 1}, {"num_blocks": 2}])
def test_an_urgent_request_takes_a_running_ones_place(scarce):
    harness = Harness(**scarce)
    harness.add(range(20), max_tokens=10)
    harness.step()
    harness.add([5], priority=-1)
    harness.finish()
    assert (list(harness.endings), harness.stats.preemptions) == ([1, 0], 1)


def test_a_request_resumes_from_its_earlier_output():
    whole = Harness()
    request = whole.add(range(20), max_tokens=12)
    whole.finish()
    resumed = Harness()
    choice = Choice(0, output_token_ids=tuple(whole.outputs[0][:5]), epoch=1)
    resumed.scheduler.add(msgspec.structs.replace(request, choices=[choice]))
    resumed.finish()
    assert resumed.outputs[0] == whole.outputs[0][5:]
