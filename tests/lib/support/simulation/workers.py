"""Fake workers. They answer the front's messages as the real ones do, and raise at one that would harm those."""

import signal

from continuo.configs.limits import blocks_for
from continuo.managers.control_messages import (
    CommandResult,
    Connect,
    EncodeImages,
    ExportKV,
    ImportKV,
    LinkLost,
    LoadModel,
    Ready,
    ReleaseTransfer,
    Rendezvous,
    SetWorkerState,
    TransferDone,
    ValidateWeights,
)
from continuo.managers.messages import Abort, Finish, Stats, Submit, TokenBatch
from support.simulation import model
from support.simulation.disk import weights_in
from support.simulation.process import FakeProcess
from support.simulation.world import Link, Violation

MAX_MODEL_LEN = 256
_ABORTED = Finish("abort")


class ReplicaProcess(FakeProcess):
    """A rank or a detokenizer. A fault in one gives the front a reason to stop the others of its replica."""

    def __init__(self, world, child_id, replica, role):
        super().__init__(world, child_id, f"{replica}/{role}")
        self.replica = replica

    def on_fault(self):
        self.world.excuse(self.replica)

    def stop(self):
        self.world.check_stop(self)
        super().stop()

    def crash_on(self, poison):
        self.world.note_poisoning(self, poison)
        if poison.effect == "hang":
            self.freeze(is_suspended=False)
        elif poison.effect == "exception":
            self.fail("RuntimeError: poisoned")
        else:
            self.kill(-signal.SIGSEGV)

    def held(self):
        """Returns the tables that must be empty when the engine is idle."""
        return {}


class FakeRank(ReplicaProcess):
    """What every worker process does: it loads weights, meets the other ranks, and follows changes of state."""

    def __init__(self, world, child_id, replica, rank):
        super().__init__(world, child_id, replica, f"rank{rank}")
        self.rank = rank
        self.assigned_state = None  # the last that the front has sent to the replica
        self.state = None
        self.weights = None  # None while it holds none
        self.offers = {}  # by transfer id: the weights that computed its tensors
        self.peers = []  # the other ranks
        self._setup = None
        self._result = None  # of the command that it is carrying out

    def send(self, message):
        if self.rank == 0 and isinstance(message, LoadModel | SetWorkerState):
            self.assigned_state = message.state
        super().send(message)

    def send_heartbeat(self):
        if not self._waits_for_a_peer():
            super().send_heartbeat()

    def kill(self, code=-signal.SIGKILL):
        if self.is_alive:
            for peer in self.peers:
                self.world.after(0.05 * self.world.random.random(), peer.fail, "RankError: a rank has gone", True)
        super().kill(code)

    def thaw(self):
        super().thaw()
        for peer in self.peers:
            peer.send_heartbeat()
            peer.wake()

    def turn(self):
        if self.peers and self._waits_for_a_peer():
            return None
        if not self.is_ready:
            return self._start()
        if self._result:
            self.report(self._result)
            self._result = None
        while self.inbox and self.is_running:
            message = self.inbox.popleft()
            if isinstance(message, ValidateWeights):
                self._result = self.validate(message)
            elif isinstance(message, SetWorkerState):
                self._result = self.set_state(message.state)
            else:
                self.handle(message)
            if self._result:
                return 0.03 * self.world.random.random()
        return self.step() if self.is_running else None

    def handle(self, message):
        raise Violation(f"{self} cannot handle {message}")

    def step(self):
        return None

    def validate(self, command):
        files = command.files
        flaw = self.world.disk.flaws.get(weights_in(files))
        if flaw == "crashes the check":
            self.world.note_failure(self.replica, "weights crashed a worker")
            self.kill(-signal.SIGSEGV)
            return None
        if flaw == "is refused" or not self.world.disk.has(files):
            return CommandResult("the update is not valid", True)
        # Every third update replaces all that the earlier ones held.
        first_needed = max(len(files.updates) - 1, 0) if weights_in(files) % 3 == 0 else 0
        return CommandResult(needed=tuple(range(first_needed, len(files.updates))))

    def set_state(self, state):
        is_stale = state.files != self.state.files
        if is_stale or not state.is_awake:
            held = {name: list(table) for name, table in self.held().items() if table}
            if held:
                raise Violation(f"{self} was told to drop its weights or its cache while it held {held}")
        if is_stale or not state.has_weights:
            self.weights = None
        self.state = state
        error = self._load_weights()
        if error:
            self.world.excuse(self.replica)
        return CommandResult(error) if self.is_alive else None

    def held(self):
        return {"offers": self.offers}

    def _waits_for_a_peer(self):
        return not all(peer.is_running for peer in self.peers)

    def _start(self):
        world = self.world
        if self._setup is None:
            if not self.inbox:
                return None
            self._setup = self.inbox.popleft()
            self.state = self._setup.state
            if self.rank == 0 and self._num_ranks() > 1:
                self.report(Rendezvous(self.address))
            return world.load_seconds * world.random.random()
        if self.rank and not self.peers:
            if not self.inbox:
                return None
            self._meet(world.by_address[self.inbox.popleft().place])
        if len(self.peers) < self._num_ranks() - 1:
            return None
        error = self._load_weights() or world.take_load_failure()
        if error:
            world.note_failure(self.replica, "failed load")
            self.fail(error)
        elif self.is_alive:
            self.announce(Ready(MAX_MODEL_LEN, world.num_blocks if self.state.is_awake else 0, self.address))
            return 0.0 if self.inbox else None
        return None

    def _num_ranks(self):
        return 1 if self._setup.stage == "encode" else self._setup.settings.tensor_parallel_size or 1

    def _meet(self, first_rank):
        if first_rank.replica != self.replica:
            raise Violation(f"{self} was told to meet {first_rank}")
        self.peers = [first_rank, *first_rank.peers]
        for peer in self.peers:
            peer.peers.append(self)
            self.world.after(0.0, peer.wake)

    def _load_weights(self):
        """Loads the weights of its state, unless it has them or needs none. Returns any error."""
        if self.weights is not None or not self.state.has_weights:
            return None
        files = self.state.files
        flaw = self.world.disk.flaws.get(weights_in(files))
        if flaw == "crashes the load":
            self.world.note_failure(self.replica, "weights crashed a worker")
            self.kill(-signal.SIGSEGV)
        elif flaw == "fails to load" or not self.world.disk.has(files):
            return "the weights could not be loaded"
        else:
            self.weights = weights_in(files)
        return None


class FakeEncoder(FakeRank):
    def __init__(self, world, child_id, replica, rank):
        super().__init__(world, child_id, replica, rank)
        self._queue = {}  # by transfer id

    def validate(self, command):
        return CommandResult()  # the workers that hold the whole model check an update

    def handle(self, message):
        if self.weights is None:
            raise Violation(f"{self} has no weights, and was sent {message}")
        if isinstance(message, EncodeImages):
            self.world.note_recovery(self.replica)
            self._queue[message.transfer_id] = message.extras
        elif isinstance(message, ReleaseTransfer):
            self._queue.pop(message.transfer_id, None)
            self.offers.pop(message.transfer_id, None)
        else:
            super().handle(message)

    def step(self):
        if not self._queue:
            return None
        transfer_id = next(iter(self._queue))
        poison = self.world.poisons.get(self._queue.pop(transfer_id).images[0].key)
        if poison:
            self.crash_on(poison)
            return None
        if self.world.chance(self.world.chance_of_failed_transfer):
            self.world.record("encoding failed")
            self.report(TransferDone(transfer_id, "an image could not be encoded"))
        else:
            self.offers[transfer_id] = self.weights
            self.report(TransferDone(transfer_id))
        return self.world.step_seconds

    def held(self):
        return {"offers": self.offers, "images": self._queue}


class _Sequence:
    __slots__ = ("blocks", "id", "index", "output", "poison", "request")

    def __init__(self, request, choice, poison):
        self.request = request
        self.id = choice.sequence_id
        self.index = choice.index
        self.output = list(choice.output_token_ids)
        self.poison = poison
        self.blocks = blocks_for(len(request.prompt_token_ids) + request.sampling.max_tokens)


class FakeWorker(FakeRank):
    """Rank 0 of a replica that runs the language model: a scheduler, a KV pool and both ends of a transfer."""

    def __init__(self, world, child_id, replica, rank):
        super().__init__(world, child_id, replica, rank)
        self.running = {}  # by sequence id
        self.waiting = {}
        self._pinned = {}  # by transfer id: the number of blocks that it holds
        self._exports = {}  # by the id of a sequence that has yet to end
        self._queued_imports = {}  # by transfer id: those that wait for room
        self._imports = {}
        self._batch = None  # what has happened since the last report
        self._detokenizer = None
        self._tokens = None

    def held(self):
        return {
            "running": self.running,
            "waiting": self.waiting,
            "blocks": self._pinned,
            "offers": self.offers,
            "exports": self._exports,
            "imports": self._imports | self._queued_imports,
        }

    def cut_link(self):
        """Breaks the link to its detokenizer, as a network may."""
        if self._tokens and self.is_running:
            self.world.note_failure(self.replica, "link cut")
            self.report(LinkLost(self._detokenizer.address))
            self._tokens = None
            self.world.after(0.3, self.world.tick_soon)

    def handle(self, message):
        if isinstance(message, Abort):
            for sequence_id in message.sequence_ids:
                self._finish(sequence_id, _ABORTED)
        elif isinstance(message, Connect):
            self._connect(self.world.by_address[message.address])
        elif isinstance(message, ReleaseTransfer):
            self._release(message.transfer_id)
        elif self.weights is None or not self.state.has_cache:
            raise Violation(f"{self} is not awake, and was sent {message}")
        elif isinstance(message, Submit):
            for request in message.requests:
                self._add(request)
        elif isinstance(message, ExportKV):
            self._pinned[message.transfer_id] = 0
            self._exports |= dict.fromkeys(message.sequence_ids, message)
        elif isinstance(message, ImportKV):
            self._queued_imports[message.transfer_id] = message
        else:
            super().handle(message)

    def step(self):
        if not self._tokens:
            return None
        if self._queued_imports:
            self._begin_imports()
        if self.waiting:
            self._admit()
        has_computed = bool(self.running)
        for sequence in list(self.running.values()):
            self._advance(sequence)
            if not self.is_running:
                return None
        batch = self._batch
        if batch is None:
            return None
        self._batch = None
        if self._exports:
            self._offer(batch)
        in_use = self.world.num_blocks - self._free_blocks()
        batch.stats = Stats(len(self.running), len(self.waiting), in_use, 0, 0, 0, 0, self.world.num_blocks)
        self._tokens.send(batch)
        return self.world.step_seconds if has_computed else None

    def _open_batch(self):
        if self._batch is None:
            self._batch = TokenBatch()
        return self._batch

    def _connect(self, detokenizer):
        if self.running or self.waiting:
            raise Violation(f"{self} got a new detokenizer while it held {[*self.running, *self.waiting]}")
        if detokenizer.replica != self.replica:
            raise Violation(f"{self} was connected to {detokenizer}")
        self._batch = None
        self._detokenizer = detokenizer
        self.world.note_recovery(self.replica)
        self._tokens = Link(self.world, detokenizer.receive)

    def _add(self, request):
        poison = self.world.poisons.get(request.sampling.seed)
        for choice in request.choices:
            if choice.sequence_id in self.running or choice.sequence_id in self.waiting:
                raise Violation(f"{self} was sent sequence {choice.sequence_id}, which it holds already")
            self.waiting[choice.sequence_id] = _Sequence(request, choice, poison)
            self._open_batch().opened.append((choice, request.text))
            if choice.epoch:
                self.world.counts["sequence resubmitted"] += 1
            if len(choice.output_token_ids) >= request.sampling.max_tokens:
                self._finish(choice.sequence_id, Finish("length"))
        if poison and poison.place == "intake" and self.is_running:
            self.crash_on(poison)

    def _free_blocks(self):
        in_use = sum(self._pinned.values())
        for sequence in self.running.values():
            in_use += sequence.blocks
        return self.world.num_blocks - in_use

    def _admit(self):
        free = self._free_blocks()
        for sequence in sorted(self.waiting.values(), key=lambda sequence: sequence.request.priority):
            free -= sequence.blocks
            if free < 0 or len(self.running) == self.world.max_num_seqs:
                return
            self.running[sequence.id] = self.waiting.pop(sequence.id)

    def _advance(self, sequence):
        batch = self._open_batch()
        poison = sequence.poison
        for _ in range(self.world.tokens_per_step):
            if poison and poison.place == "step" and len(sequence.output) == poison.position:
                self.crash_on(poison)
                return
            if self.world.is_pooling:
                finish = model.pool(sequence.request, self.weights)
            else:
                finish = model.add_token(sequence.request, sequence.index, sequence.output, self.weights)
                batch.sequence_ids.append(sequence.id)
                batch.token_ids.append(sequence.output[-1])
            if finish:
                self._finish(sequence.id, finish)
                return

    def _finish(self, sequence_id, finish):
        if self.running.pop(sequence_id, None) or self.waiting.pop(sequence_id, None):
            self._open_batch().endings[sequence_id] = finish

    def _offer(self, batch):
        for sequence_id, finish in batch.endings.items():
            export = self._exports.pop(sequence_id, None) if finish.reason == "length" else None
            if export and export.transfer_id not in self.offers:
                self.offers[export.transfer_id] = self.weights
                self._pinned[export.transfer_id] = len(export.hashes)
                self.report(TransferDone(export.transfer_id))

    def _begin_imports(self):
        for command in sorted(self._queued_imports.values(), key=lambda command: command.priority):
            is_behind = any(sequence.request.priority <= command.priority for sequence in self.waiting.values())
            if is_behind or len(command.hashes) > self._free_blocks():
                self.world.counts["import waited for room"] += 1
                return
            self._imports[command.transfer_id] = self._queued_imports.pop(command.transfer_id)
            self._pinned[command.transfer_id] = len(command.hashes)
            self.world.after(0.03 * self.world.random.random(), self._fetch, command)

    def _fetch(self, command, has_timed_out=False):
        world = self.world
        if command.transfer_id not in self._imports or not self.is_alive:
            return
        source = world.by_address[command.sources[0]]
        if not (source.is_running and self.is_running) and not has_timed_out:
            world.after(world.transfer_timeout, self._fetch, command, True)
            return
        weights = source.offers.get(command.transfer_id) if source.is_running else None
        if weights is None or world.chance(world.chance_of_failed_transfer):
            world.record("transfer failed")
            error = "nothing came"
        elif weights != self.weights:
            raise Violation(f"{self} has weights {self.weights}, and imported tensors made with weights {weights}")
        else:
            world.record("KV transfer" if isinstance(source, FakeWorker) else "encoder transfer")
            error = None
        del self._imports[command.transfer_id]
        self.report(TransferDone(command.transfer_id, error))

    def _release(self, transfer_id):
        for table in (self.offers, self._queued_imports, self._imports):
            table.pop(transfer_id, None)
        if self._exports:
            self._exports = {key: export for key, export in self._exports.items() if export.transfer_id != transfer_id}
        if self._pinned.pop(transfer_id, 0):
            self._open_batch()  # so that it reports its new figures
