"""The cluster controller's supervision, with scripted children and a clock that is only a number."""

import collections
import signal
from types import SimpleNamespace

import pytest

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import EngineError
from continuo.configs.model import ModelConfig
from continuo.configs.model_files import ModelFiles, StagedFiles
from continuo.managers.cluster.commands import AddReplica, DrainReplica, LoadEngine, UpdateWeights
from continuo.managers.cluster.controller import ClusterController
from continuo.managers.cluster.events import (
    ChildExited,
    ChildMessage,
    Deliver,
    Fatal,
    Kill,
    Resolve,
    Send,
    Spawn,
    SpawnFailed,
    TextReceived,
    Tick,
)
from continuo.managers.control_messages import (
    CommandResult,
    Heartbeat,
    Hello,
    LoadModel,
    LoadTokenizer,
    Ready,
    SetWorkerState,
    Usage,
    ValidateWeights,
    WorkerState,
)
from continuo.managers.messages import Abort, Choice, Finish, Request, Sampling, Submit, TextBatch, TextPiece
from continuo.managers.vocabulary import Vocabulary
from support.checkpoints import byte_level_tokenizer

VOCABULARY = Vocabulary(byte_level_tokenizer())
MODEL_CONFIG = ModelConfig(vocab_size=100, hidden_size=1, layers=(), max_positions=100, norm_eps=0.0)
MAX_NUM_SEQS = 4
UPDATE = UpdateWeights(1, StagedFiles(1, b"new"))


class Cluster:
    """Plays the front loop and the children. A worker gives each of its oldest sequences one token a tick."""

    def __init__(self, **settings):
        settings = EngineSettings(model="model", max_num_seqs=MAX_NUM_SEQS, **settings)
        self.controller = ClusterController(settings, new_salt=str)
        self.now = 0.0
        self.events = []
        self.children = {}  # each live one's Spawn, by id
        self.queues = collections.defaultdict(dict)  # by worker: each sequence's choice, and its tokens left
        self.answers = {}
        self.finishes = {}
        self.fatal = None
        self.spawn_failure = None
        self.exits_when_killed = True
        self.is_deadly = lambda spawn, message: False
        self.refuses = lambda spawn, message: False
        model = LoadModel(
            settings, SimpleNamespace(model_config=MODEL_CONFIG), WorkerState(ModelFiles(MODEL_CONFIG, b"old"))
        )
        self.run(0.3, LoadEngine(0, model, LoadTokenizer(None), VOCABULARY))
        assert self.answers == {0: 100}

    @property
    def status(self):
        return self.controller.status()

    def child(self, name):
        return next(child for child, spawn in self.children.items() if spawn.name == name)

    def die(self, child):
        del self.children[child]
        self.events.append(ChildExited(child, -signal.SIGKILL))

    def run(self, seconds, *commands):
        self.events += commands
        for _ in range(round(seconds * 10)):
            if self.fatal:
                return
            self.now += 0.1
            self._step_children()
            events = [*self.events, Tick()]
            self.events = []
            for action in self.controller.handle(events, self.now):
                self._perform(action)

    def _step_children(self):
        detokenizers = {spawn.replica: child for child, spawn in self.children.items() if spawn.role == "detokenizer"}
        for child, spawn in self.children.items():
            self.events.append(ChildMessage(child, Heartbeat(Usage())))
            queue = self.queues[child]
            pieces = []
            for sequence_id, (choice, tokens_left) in list(queue.items())[:MAX_NUM_SEQS]:
                queue[sequence_id] = choice, tokens_left - 1
                finish = Finish("length") if tokens_left == 1 else None
                pieces.append(TextPiece(sequence_id, choice.epoch, "a", 5, finish=finish))
                if finish:
                    del queue[sequence_id]
            if pieces and spawn.replica in detokenizers:
                self.events.append(TextReceived(detokenizers[spawn.replica], TextBatch(pieces)))

    def _perform(self, action):
        match action:
            case Spawn() if self.spawn_failure:
                self.events.append(SpawnFailed(action.child, *self.spawn_failure))
            case Spawn():
                self.children[action.child] = action
                self.events.append(ChildMessage(action.child, Hello(f"inbox-{action.child}", 1)))
            case Kill() if action.child in self.children and self.exits_when_killed:
                self.die(action.child)
            case Send() if action.child in self.children:
                self._receive(action.child, action.message)
            case Deliver():
                self.finishes |= {piece.sequence_id: piece.finish for piece in action.batch.pieces if piece.finish}
            case Resolve():
                self.answers[action.call_id] = action.result
            case Fatal():
                self.fatal = action.error

    def _receive(self, child, message):
        spawn = self.children[child]
        if self.is_deadly(spawn, message):
            self.die(child)
        elif isinstance(message, LoadModel | LoadTokenizer):
            self.events.append(ChildMessage(child, Ready(100, 100)))
        elif isinstance(message, ValidateWeights | SetWorkerState):
            error = "no memory" if self.refuses(spawn, message) else None
            self.events.append(ChildMessage(child, CommandResult(error)))
        elif isinstance(message, Submit):
            for request in message.requests:
                for choice in request.choices:
                    tokens_left = request.sampling.max_tokens - len(choice.output_token_ids)
                    self.queues[child][choice.sequence_id] = choice, tokens_left
        elif isinstance(message, Abort):
            for sequence_id in message.sequence_ids:
                if sequence_id in self.queues[child]:
                    choice, _ = self.queues[child].pop(sequence_id)
                    piece = TextPiece(sequence_id, choice.epoch, "", finish=Finish("abort"))
                    self.events.append(TextReceived(child + 1, TextBatch([piece])))


def submit(sequence_ids, max_tokens):
    sampling = Sampling(seed=0, max_tokens=max_tokens)
    return Submit([Request(prompt_token_ids=[5], choices=[Choice(i)], sampling=sampling) for i in sequence_ids])


def sets_new_weights(message):
    return isinstance(message, LoadModel | SetWorkerState) and message.state.files.folder == b"new"


def test_a_request_that_kills_the_worker_before_it_is_scheduled_costs_four_restarts():
    cluster = Cluster()
    cluster.is_deadly = lambda spawn, message: (
        isinstance(message, Submit) and any(request.choices[0].sequence_id == 99 for request in message.requests)
    )
    cluster.run(1, submit(range(3 * MAX_NUM_SEQS), max_tokens=40))
    cluster.run(30, submit([99], max_tokens=5))
    assert "this request was dropped" in cluster.finishes[99].error
    assert cluster.status.restarts == 4
    assert [cluster.finishes[i] for i in range(3 * MAX_NUM_SEQS)] == [Finish("length")] * 3 * MAX_NUM_SEQS


@pytest.mark.parametrize("replicas", [1, 2])
def test_two_unrelated_deaths_do_not_fail_a_weight_update(replicas):
    cluster = Cluster(data_parallel_size=replicas)
    deaths = [True, True]
    cluster.is_deadly = lambda spawn, message: sets_new_weights(message) and bool(deaths) and deaths.pop()
    cluster.run(3, UPDATE)
    assert cluster.answers[UPDATE.call_id] == 1
    assert cluster.status.restarts == 2
    assert cluster.status.weight_version == 1


@pytest.mark.parametrize(("max_restarts", "restarts"), [(8, 3), (2, 2)])
def test_weights_that_keep_killing_the_worker_are_rolled_back_within_the_restart_limit(max_restarts, restarts):
    cluster = Cluster(max_restarts=max_restarts)
    cluster.is_deadly = lambda spawn, message: sets_new_weights(message)
    cluster.run(5, UPDATE, submit([0], max_tokens=2))
    error = cluster.answers[UPDATE.call_id]
    assert isinstance(error, EngineError)
    assert str(error).endswith("nothing was changed")
    assert cluster.status.restarts == restarts
    assert cluster.status.weight_version == 0
    assert cluster.fatal is None


def test_a_replica_that_fails_to_catch_up_gets_no_request():
    cluster = Cluster(data_parallel_size=2)
    late = cluster.child("worker-1")
    cluster.refuses = lambda spawn, message: spawn.child == late and isinstance(message, SetWorkerState)
    cluster.spawn_failure = ("no memory to fork with", False)
    cluster.die(cluster.child("worker-1 detokenizer"))
    cluster.run(0.6, UPDATE)
    assert cluster.answers[UPDATE.call_id] == 1
    cluster.spawn_failure = None
    for sequence_id in range(30):
        cluster.run(0.1, submit([sequence_id], max_tokens=50))
        assert not cluster.queues[late]
    assert late not in cluster.children
    assert [figures["status"] for figures in cluster.status.replicas] == ["ok", "ok"]


def test_a_restart_waits_for_descriptors_for_as_long_as_they_are_short():
    cluster = Cluster(max_restarts=2)
    cluster.spawn_failure = ("[Errno 24] Too many open files", True)
    cluster.die(cluster.child("worker"))
    cluster.run(30, submit([0], max_tokens=2))
    assert cluster.fatal is None
    assert cluster.status.is_recovering
    cluster.spawn_failure = None
    cluster.run(2)
    assert cluster.finishes == {0: Finish("length")}
    assert cluster.status.restarts == 1


def test_any_other_failure_to_spawn_uses_up_the_restarts():
    cluster = Cluster(max_restarts=2)
    cluster.spawn_failure = ("no memory to fork with", False)
    cluster.die(cluster.child("worker"))
    cluster.run(5)
    assert "no memory to fork with; restarts have not helped" in str(cluster.fatal)


def test_a_restart_waits_for_the_killed_children_while_the_other_replica_serves():
    cluster = Cluster(data_parallel_size=2)
    cluster.exits_when_killed = False
    cluster.die(cluster.child("worker-0"))
    cluster.run(29, submit([0], max_tokens=2))
    assert cluster.finishes == {0: Finish("length")}
    assert cluster.status.restarts == 0
    cluster.run(2)  # one that is stuck in a driver is not waited for any longer
    assert cluster.status.restarts == 1


def test_the_capacity_follows_added_and_drained_replicas():
    cluster = Cluster()
    assert cluster.status.sequence_capacity == MAX_NUM_SEQS
    cluster.run(0.5, AddReplica(1, "worker"))
    assert cluster.answers[1] == "worker-1"
    assert cluster.status.sequence_capacity == 2 * MAX_NUM_SEQS
    cluster.run(0.5, DrainReplica(2, "worker"))
    assert cluster.answers[2] == "worker"
    assert cluster.status.sequence_capacity == MAX_NUM_SEQS
