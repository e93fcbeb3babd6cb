"""One simulated engine: its topology, its fake children, and the checks on the cluster as a whole."""

from collections import Counter

from msgspec.structs import replace

from continuo.configs.model import ModelConfig, ModelDescription, Vision
from continuo.configs.model_files import ModelFiles
from continuo.configs.pooling import Pooling
from continuo.configs.settings import EngineSettings
from support.simulation.adapter import Front
from support.simulation.caller import Caller
from support.simulation.detokenizer import FakeDetokenizer
from support.simulation.disk import BASE, FakeDisk, names_in, weights_in
from support.simulation.model import IMAGE_TOKEN
from support.simulation.schedule import Schedule
from support.simulation.workers import FakeEncoder, FakeRank, FakeWorker
from support.simulation.world import Violation, World

TOPOLOGIES = {
    "single": {},
    "replicated": {"data_parallel_size": 2},
    "tensor-parallel": {"tensor_parallel_size": 2},
    "prefill/decode": {"prefill_workers": 1, "decode_workers": 1},
    "encode": {"encode_workers": 1},
    "three stages": {"encode_workers": 1, "prefill_workers": 1, "decode_workers": 1},
    "wide stages": {"prefill_workers": 2, "decode_workers": 2},
    "tensor-parallel stages": {"prefill_workers": 1, "decode_workers": 1, "tensor_parallel_size": 2},
}
_MIX = (*TOPOLOGIES, *("single", "single", "single", "replicated", "replicated", "prefill/decode") * 2, "encode")
_NEVER_GIVES_UP = 1000
_FAILED_LOAD_WEIGHT = 3

_SIZES = ("hidden_size", "intermediate_size", "num_layers", "num_heads", "num_kv_heads", "head_dim")
_TEXT = ModelConfig(vocab_size=100, max_positions=256, norm_eps=1e-6, **dict.fromkeys(_SIZES, 1))
_TILES = dict.fromkeys(("tile_size", "patch_size", "merged", "longest_edge", "resample"), 1)
_VISION = Vision(tower=_TEXT, splits=False, mean=(), deviation=(), token_id=IMAGE_TOKEN, **_TILES)
_MODELS = {
    "text": _TEXT,
    "vision": replace(_TEXT, vision=_VISION),
    "pooling": replace(_TEXT, pooling=Pooling(methods=("mean",))),
}


class ClusterWorld(World):
    def __init__(self, seed, trace=None):
        super().__init__(seed, trace)
        topology = self.pick(_MIX)
        has_encoder = "encode_workers" in TOPOLOGIES[topology]
        kind = "vision" if has_encoder else self.pick(("text",) * 8 + ("vision", "pooling"))
        self.has_vision = kind == "vision"
        self.is_pooling = kind == "pooling"
        self.max_num_seqs = self.pick((1, 2, 4, 8))
        self.num_blocks = self.pick((6, 12, 64))
        self.tokens_per_step = self.pick((1, 1, 2, 3))  # more than one, as with speculation
        self.step_seconds = self.pick((0.005, 0.02, 0.05))
        self.load_seconds = self.pick((0.02, 0.2))
        self.transfer_timeout = self.pick((0.5, 10.0))
        self.chance_of_failed_transfer = self.pick((0.0, 0.0, 0.3))
        self.watchdog_timeout = 0.0 if self.chance(0.03) else 3.0
        self.settings = EngineSettings(
            model="simulated",
            max_num_seqs=self.max_num_seqs,
            watchdog_timeout=self.watchdog_timeout,
            max_restarts=self.pick((0, 1, 3, 8)) if self.chance(0.1) else _NEVER_GIVES_UP,
            enable_prefix_caching=self.chance(0.85),
            **TOPOLOGIES[topology],
        )
        self.description = ModelDescription(shape=_MODELS[kind], tokenizer=None)
        self.files = ModelFiles(_MODELS[kind], BASE)
        self.record(f"topology: {topology}")
        self.record(f"model: {kind}")

        self.by_address = {}  # every child that was ever started
        self.replica_names = []  # likewise
        self.poisons = {}  # by a request's seed, and by the key of an image that is the cause
        self.stale_pieces = []  # text that was on its way when its detokenizer was stopped
        self.spawn_failures = []  # whether each of the next attempts fails
        self.load_failures = 0  # that are still to come
        self.failures = 0
        self.stray_failures = 0  # that no live request caused
        self._failures_at = Counter()  # by replica, weighted as the restart limit weighs them
        self._open_failures = Counter()  # by replica: those that it has yet to recover from
        self._phase = "starting"

        self.disk = FakeDisk(self)
        self.caller = Caller(self)
        self.schedule = Schedule(self)
        self.front = Front(self)

    def run(self):
        self.front.start()
        super().run()

    # What the front asks for, and what it reports.

    def spawn(self, child_id, replica, role, rank):
        """Starts a child, or raises `OSError`."""
        if replica not in self.replica_names:
            self.replica_names.append(replica)
        if self.spawn_failures and self.spawn_failures.pop():
            self.note_failure(replica, "failed spawn")
            self.tick_soon()
            raise OSError("cannot allocate memory")
        if role == "detokenizer":
            child = FakeDetokenizer(self, child_id, replica)
        elif replica.startswith("encode"):
            child = FakeEncoder(self, child_id, replica, rank)
        else:
            child = (FakeRank if rank else FakeWorker)(self, child_id, replica, rank)
        self.log("front starts", child)
        self.by_address[child.address] = child
        return child

    def on_started(self):
        self._phase = "disturbed"
        self.schedule.start()

    def on_fatal(self, reason):
        if max(self._failures_at.values(), default=0) <= self.settings.max_restarts:
            raise Violation(f"the engine gave up before any replica had used its restarts: {reason}")
        self.record("engine gave up", reason)
        self.is_over = True

    def on_progress(self):
        if not (self.schedule.num_pending or self.caller.sequences or self.caller.calls):
            self.after(0.0, self._wind_down)

    def _wind_down(self):
        """Once the schedule is over, wakes the engine and checks that it still serves."""
        if self.schedule.num_pending or self.caller.sequences or self.caller.calls:
            return
        if not self.caller.is_awake:
            self.schedule.wake()
        elif self._phase == "disturbed":
            self._phase = "last request"
            self.schedule.send_request()
        else:
            self._phase = "idle"
            self.tick_soon()

    # Faults.

    def note_failure(self, replica, what, *details, is_stray=True):
        self.record(what, replica, *details)
        self.excuse(replica)
        self.failures += 1
        if is_stray:
            self.stray_failures += 1
        self._open_failures[replica] += 1
        self._failures_at[replica] += _FAILED_LOAD_WEIGHT if what == "failed load" else 1

    def note_recovery(self, replica):
        if replica in self._open_failures and all(child.is_running for child in self.children_of(replica)):
            del self._open_failures[replica]

    def count_open_failures(self):
        """Returns the number of earlier failures that the front may notice only from now on."""
        return sum(self._open_failures.values())

    def children_of(self, replica):
        return [child for child in self.children if child.replica == replica]

    def note_poisoning(self, child, poison):
        is_live = any(choice.sequence_id in self.caller.sequences for choice in poison.request.choices)
        self.note_failure(child.replica, f"poison struck in {poison.place}", child, is_stray=not is_live)

    def excuse(self, replica):
        for child in self.children_of(replica):
            child.has_excuse = True

    def take_load_failure(self):
        if not self.load_failures:
            return None
        self.load_failures -= 1
        return "the device is out of memory"

    def poison_for_detokenizer(self, tokens):
        for poison in self.poisons.values():
            if poison.place == "detokenizer" and poison.request.choices[0].sequence_id in tokens.sequence_ids:
                return poison
        return None

    # Checks.

    def check_stop(self, child):
        if child.has_excuse or self._open_failures.get(child.replica):
            return
        if not any(call.kind == "drain" and call.target == child.replica for call in self.caller.calls.values()):
            raise Violation(f"{child} was stopped, though nothing was wrong with its replica")
        if isinstance(child, FakeWorker):
            unfinished = [key for key in (*child.running, *child.waiting) if key in self.caller.sequences]
            if unfinished:
                raise Violation(f"{child} was drained, but was stopped before it had finished {unfinished}")

    def check_resize(self, call, result):
        if isinstance(result, Exception):
            return
        children = self.children_of(result)
        if call.kind == "drain":
            if children or result != call.target:
                raise Violation(f"{call} returned {result!r}, and these remain: {children}")
        elif not (result.startswith(call.target) and children and all(child.is_ready for child in children)):
            raise Violation(f"{call} returned {result!r} before that had loaded")

    def unfinished(self):
        caller = self.caller
        if caller.sequences:
            yield f"sequences {list(caller.sequences)} have not ended"
        if caller.calls:
            yield f"{list(caller.calls.values())} have not been resolved"
        if self._phase != "idle":
            yield f"the run is in the phase {self._phase!r}"
            return
        for child in self.children:
            yield from self._unsettled(child)
        for name, table in self.front.tables().items():
            if table:
                yield f"the controller's {name} still has {table}"
        yield from self._wrong_replicas()
        if caller.stats.running or caller.stats.waiting or caller.stats.blocks_in_use:
            yield f"the engine's figures are {caller.stats}"
        needed = {BASE}.union(*(names_in(child.state.files) for child in self.children if isinstance(child, FakeRank)))
        if self.disk.names != needed:
            yield f"the staged files are {sorted(self.disk.names)}, but the workers need {sorted(needed)}"

    def _unsettled(self, child):
        if not (child.is_running and child.is_ready) or child.inbox:
            yield f"{child} is not serving"
            return
        for name, table in child.held().items():
            if table:
                yield f"{child} still holds {name}: {list(table)}"
        if isinstance(child, FakeWorker | FakeEncoder):
            state = child.state
            is_current = child.weights == weights_in(state.files) == self.caller.weights[-1]
            if not (is_current and state.is_awake and state.flushes == self.caller.flushes):
                yield f"{child} has weights {child.weights}, in {state}"

    def _wrong_replicas(self):
        expected = Counter()
        for worker in self.front.workers():
            num_ranks = self.settings.tensor_parallel_size or 1
            expected[worker["name"]] = 1 if worker["stage"] == "encode" else num_ranks + 1
            if worker["status"] != "ok" or worker["inbound"] or worker["pending_tokens"]:
                yield f"the status has {worker}"
        if expected != Counter(child.replica for child in self.children):
            yield f"the children are {self.children}, but the replicas are {list(expected)}"
