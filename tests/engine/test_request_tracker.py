"""The request tracker around the real scheduler and detokenizer, and the quarantine's choice of suspects."""

import functools
import math
from collections import defaultdict, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from continuo.managers.cluster.commands import Pause
from continuo.managers.cluster.quarantine import Quarantine
from continuo.managers.cluster.requests import RequestTracker
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.messages import Abort, Choice, Request, Sampling, Submit, TextBatch, TextOptions, TextPiece
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.vocabulary import Vocabulary
from support.checkpoints import byte_level_tokenizer
from support.fake_runner import FakeRunner, plain_worker

VOCABULARY = Vocabulary(byte_level_tokenizer())
VOCABULARY.update({token: [b"a", b"b", b"ab", b"\xc3", b"\xa9"][token % 5] for token in range(4, 40)})
REQUESTS = [
    Request(
        prompt_token_ids=[i] * (1 + 9 * i),
        choices=[Choice(2 * i), Choice(2 * i + 1, 1)],
        sampling=Sampling(seed=i, max_tokens=25, stop_token_ids=(0,)),
        text=TextOptions(stop=("abab", "éb")),
    )
    for i in range(3)
]


class Pipeline:
    def __init__(self):
        self.tracker = RequestTracker(VOCABULARY)
        self.pieces = defaultdict(list)
        self.restart()
        self.tracker.apply(Submit(REQUESTS))

    def restart(self):
        self.worker = plain_worker(Scheduler(20, 4, 32), FakeRunner(4, 32), overlap=True)
        self.detokenizer = DetokenizerManager(VOCABULARY)
        self.in_transit = deque()

    def turn(self, lag):
        for message in self.tracker.take_messages(0.0):
            self.worker.handle(message)
        if tokens := self.worker.step():
            self.in_transit.append(self.detokenizer.process(tokens))
        pieces = self.tracker.take_last_pieces()
        while len(self.in_transit) > lag:
            pieces += self.tracker.record(self.in_transit.popleft()).pieces
        for piece in pieces:
            self.pieces[piece.sequence_id].append(piece)

    def finish(self):
        self.tracker.apply(Pause(list(range(6)), False))
        for _ in range(250):
            self.turn(0)
        assert not self.tracker.sequences
        assert not self.tracker.waiting
        assert not self.tracker.on_replica("")
        assert not self.worker.has_work
        outputs = {}
        for sequence_id, pieces in self.pieces.items():
            assert [bool(piece.finish) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
            token_ids = [piece.token_id for piece in pieces if piece.token_id is not None]
            outputs[sequence_id] = token_ids, "".join(piece.text for piece in pieces), pieces[-1].finish
        return outputs


@functools.cache
def undisturbed_outputs():
    return Pipeline().finish()


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.sampled_from(["crash", "pause", "resume", "abort"]), st.integers(0, 5), st.integers(0, 6)))
)
def test_every_sequence_ends_once_with_its_undisturbed_output(events):
    pipeline = Pipeline()
    aborted = set()
    for event, sequence_id, turns in events:
        if event == "crash":
            pipeline.tracker.lose_replica("")
            pipeline.restart()
        elif event == "abort":
            aborted.add(sequence_id)
            pipeline.tracker.apply(Abort([sequence_id]))
        else:
            pipeline.tracker.apply(Pause([sequence_id], event == "pause"))
        for _ in range(turns):
            pipeline.turn(lag=sequence_id % 3)
    outputs = pipeline.finish()
    for sequence_id, (token_ids, text, finish) in undisturbed_outputs().items():
        if sequence_id in aborted and outputs[sequence_id][2].reason == "abort":
            assert outputs[sequence_id][0] == token_ids[: len(outputs[sequence_id][0])]
        else:
            assert outputs[sequence_id] == (token_ids, text, finish)


def tracker_with_requests():
    tracker = RequestTracker(VOCABULARY)
    tracker.apply(Submit(REQUESTS))
    return tracker


def test_pieces_from_an_earlier_epoch_are_dropped():
    tracker = tracker_with_requests()
    for _ in range(2):
        tracker.lose_replica("")
        tracker.take_messages(0.0)
    pieces = [TextPiece(0, 0, "stale", 5), TextPiece(0, 1, "fresh", 5), TextPiece(99, 1, "unknown", 5)]
    assert [piece.text for piece in tracker.record(TextBatch(pieces)).pieces] == ["fresh"]


def test_a_change_of_state_that_is_not_in_the_table_is_refused():
    tracker = tracker_with_requests()
    sequence = tracker.sequences[0]
    tracker.place([sequence], "first", 0.0)
    with pytest.raises(RuntimeError, match="sequence 0 cannot go from RUNNING to RUNNING"):
        tracker.place([sequence], "second", 0.0)


def test_isolation_takes_the_idlest_replica_and_leaves_the_others_alone():
    tracker = tracker_with_requests()
    quarantine = Quarantine(tracker, 4)
    for sequence_id, replica in ((1, "busy"), (2, "busy"), (3, "idle")):
        tracker.place([tracker.sequences[sequence_id]], replica, 0.0)
    for _ in range(2):
        tracker.place([tracker.sequences[0]], "lost", 0.0)
        quarantine.record_crash("lost", math.inf, 0.0)
        tracker.lose_replica("lost")
    assert quarantine.next_isolated(["busy", "idle"]) is None
    assert quarantine.isolation_replica == "idle"
    assert tracker.take_aborts() == {"idle": [3]}
    tracker.lose_replica("idle")
    assert quarantine.next_isolated(["busy", "idle"]).id == 0
    assert {sequence.id for sequence in quarantine.unsuspected()} == {3, 4, 5}


def test_a_sequence_is_not_blamed_for_a_worker_that_was_silent_before_it_came():
    tracker = tracker_with_requests()
    quarantine = Quarantine(tracker, 4)
    for silent_s, is_isolated in ((3, False), (3, False), (0.2, False), (0.2, True)):
        tracker.place([tracker.sequences[0]], "worker", 10.0)
        quarantine.record_crash("worker", last_heard=10.0 - silent_s, now=30.0)
        tracker.lose_replica("worker")
        assert (quarantine.next_isolated(["worker"]) is not None) == is_isolated


@pytest.mark.parametrize(("last_heard", "is_blamed"), [(10.0, False), (11.5, True)])
def test_a_sequence_is_not_alone_on_a_worker_that_may_be_stuck_on_aborted_ones(last_heard, is_blamed):
    tracker = tracker_with_requests()
    quarantine = Quarantine(tracker, 4)
    for placed_ids in ([0], [0, 1]):  # a stray kill, and then a lost detokenizer
        tracker.place([tracker.sequences[sequence_id] for sequence_id in placed_ids], "worker", 10.0)
        quarantine.record_crash("worker", math.inf, 10.0)
        stale_ids = tracker.lose_replica("worker")
    quarantine.record_unconfirmed_aborts("worker", stale_ids, 10.0)
    tracker.place([tracker.sequences[0]], "worker", 10.1)
    culprit = quarantine.record_crash("worker", last_heard, 14.0, quarantine.take_leftovers("worker", last_heard))
    assert (culprit is not None) == is_blamed


def test_a_sequence_that_had_long_been_queued_is_not_blamed():
    tracker = tracker_with_requests()
    quarantine = Quarantine(tracker, 2)
    tracker.take_messages(0.0)
    quarantine.record_crash("", last_heard=60.0, now=60.0)
    assert list(quarantine.records) == [0, 1]
