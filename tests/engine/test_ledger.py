"""The ledger around the real scheduler and detokenizer, with messages that lag and children that are lost."""

from collections import defaultdict, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from continuo.engine.orchestrator.base import Pause
from continuo.engine.orchestrator.ledger import Ledger
from continuo.engine.orchestrator.suspects import Suspects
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
        self.ledger, self.pieces = Ledger(VOCABULARY), defaultdict(list)
        self.suspects = Suspects(self.ledger, 4)
        self.restart()
        self.ledger.apply(Submit(REQUESTS))

    def restart(self):
        self.worker = plain_worker(Scheduler(20, 4, 32), FakeRunner(4, 32), overlap=True)
        self.detokenizer, self.in_transit = DetokenizerManager(VOCABULARY), deque()

    def turn(self, lag):
        suspect = self.suspects.hold_court([""])
        entries = self.suspects.unsuspected() if self.suspects.court is None else filter(None, [suspect])
        for message in self.ledger.take_messages(entries):
            self.worker.handle(message)
        if tokens := self.worker.step():
            self.in_transit.append(self.detokenizer.process(tokens))
        pieces = self.ledger.take_endings()
        while len(self.in_transit) > lag:
            pieces += self.ledger.record(self.in_transit.popleft()).pieces
        for piece in pieces:
            self.pieces[piece.sequence_id].append(piece)

    def finish(self):
        self.ledger.apply(Pause(list(range(6)), False))
        for _ in range(250):
            self.turn(0)
        assert not any([self.ledger.entries, self.ledger.placed, self.ledger.waiting, self.worker.has_work])
        for pieces in self.pieces.values():
            assert [bool(piece.ending) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        return {
            i: ([p.token_id for p in own if p.token_id is not None], "".join(p.text for p in own), own[-1].ending)
            for i, own in self.pieces.items()
        }


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from(["crash", "pause", "resume", "abort"]), st.integers(0, 5), st.integers(0, 6)))
)
def test_every_sequence_ends_once_with_its_undisturbed_output(events):
    pipeline, aborted = Pipeline(), set()
    for event, sequence_id, turns in events:
        if event == "crash":
            pipeline.suspects.strike()
            pipeline.ledger.unplace_all()
            pipeline.restart()
        elif event == "abort":
            aborted.add(sequence_id)
            pipeline.ledger.apply(Abort([sequence_id]))
        else:
            pipeline.ledger.apply(Pause([sequence_id], event == "pause"))
        for _ in range(turns):
            pipeline.turn(lag=sequence_id % 3)
    outputs = pipeline.finish()
    for sequence_id, (token_ids, text, ending) in Pipeline().finish().items():
        if sequence_id in aborted and outputs[sequence_id][2].reason == "abort":
            assert outputs[sequence_id][0] == token_ids[: len(outputs[sequence_id][0])]
        else:
            assert outputs[sequence_id] == (token_ids, text, ending)


def test_pieces_from_an_earlier_epoch_are_dropped():
    ledger = Pipeline().ledger
    for _ in range(2):
        ledger.unplace_all()
        ledger.take_messages(ledger.waiting.values())
    pieces = [TextPiece(0, 0, "stale", 5), TextPiece(0, 1, "fresh", 5), TextPiece(99, 1, "unknown", 5)]
    assert [piece.text for piece in ledger.record(TextBatch(pieces)).pieces] == ["fresh"]


def test_a_trial_takes_the_idlest_worker_and_leaves_the_others_alone():
    ledger, suspects = (pipeline := Pipeline()).ledger, pipeline.suspects
    for sequence_id, place in ((1, "busy"), (2, "busy"), (3, "idle")):
        ledger.place([ledger.entries[sequence_id]], place)
    for _ in range(2):
        ledger.place([ledger.entries[0]], "lost"), suspects.strike("lost"), ledger.unplace_all("lost")
    assert (suspects.hold_court(["busy", "idle"]), suspects.court, ledger.take_aborts()) == (
        None,
        "idle",
        {"idle": [3]},
    )
    ledger.unplace_all("idle")
    assert suspects.hold_court(["busy", "idle"]).id == 0
    assert {entry.id for entry in suspects.unsuspected()} == {3, 4, 5}


def test_a_sequence_is_not_blamed_for_a_worker_that_was_silent_before_it_came():
    ledger, suspects = (pipeline := Pipeline()).ledger, pipeline.suspects
    for silent_s, on_trial in ((3, 0), (3, 0), (0.2, 0), (0.2, 1)):
        ledger.place([entry := ledger.entries[0]])
        suspects.strike(last_heard=entry.placed_time - silent_s), ledger.unplace_all()
        assert len(suspects.on_trial) == on_trial
