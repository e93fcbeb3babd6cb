"""Draws what happens in a run of the cluster: requests, calls and faults, at random times."""

from typing import NamedTuple

from continuo.managers.messages import NO_EXTRAS, Choice, Image, ModelExtras, Request, Sampling, TextOptions
from support.simulation import model
from support.simulation.caller import AdminCall
from support.simulation.detokenizer import FakeDetokenizer
from support.simulation.disk import FakeStaged
from support.simulation.workers import FakeWorker

# Most runs are short, since most bugs need only a few things to coincide. The long ones reach deeper states.
_NUM_OPERATIONS = (3,) * 8 + (4,) * 10 + (5,) * 9 + (6,) * 6 + (8,) * 4 + (12,) * 2 + (30,)
_GAPS_S = (0.0, 0.002, 0.01, 0.01, 0.03, 0.03, 0.1, 0.3)
_FLAWS = (None,) * 8 + ("is refused", "is refused", "fails to load", "crashes the check", "crashes the load")
_PLAIN_TEXT = TextOptions()


class Poison(NamedTuple):
    """How a request brings down each child that runs it."""

    request: Request
    place: str  # intake, step or detokenizer
    position: int  # the length of its output by then
    effect: str  # signal, exception or hang


class Schedule:
    """Each run draws from only a few kinds of disturbance, so that those meet one another often."""

    def __init__(self, world):
        self._world = world
        self._caller = world.caller
        self._num_requests = 0
        self._num_sequences = 0
        self._num_updates = 0
        self.num_pending = 0  # operations that are still to come

    def start(self):
        world = self._world
        disturbances = (
            *(self.kill, self.kill, self.kill, self.freeze, self.break_restart, self.cut_link, self.send_poison),
            *(self.abort, self.pause, self.update, self.update, self.sleep, self.flush, self.add, self.drain),
        )
        chosen = [world.pick(disturbances) for _ in range(world.pick((1, 2, 2, 3, 3, 5)))]
        delay = 0.0
        self._plan(delay, self.send_request)
        self._plan(0.03 * world.random.random(), chosen[0])
        for _ in range(world.pick(_NUM_OPERATIONS) - 2):
            delay += world.pick(_GAPS_S) * world.random.random()
            if world.chance(0.002):
                delay += 70.0  # long enough for earlier failures to be forgiven
            self._plan(delay, self.send_request if world.chance(0.45) else world.pick(chosen))

    def _plan(self, delay, operation, *arguments):
        self.num_pending += 1
        self._world.after(delay, self._carry_out, operation, arguments)

    def _carry_out(self, operation, arguments):
        operation(*arguments)
        self.num_pending -= 1
        self._world.on_progress()

    # What the caller does.

    def send_request(self):
        self._caller.submit(self._new_request())

    def send_poison(self):
        world = self._world
        request = self._new_request(may_stop_early=False)
        place = world.pick(("intake", "step") if world.is_pooling else ("intake", "step", "step", "detokenizer"))
        position = world.pick(range(request.sampling.max_tokens))
        poison = Poison(request, place, position, world.pick(("signal", "signal", "exception", "exception", "hang")))
        if poison.effect == "hang" and not world.watchdog_timeout:
            poison = poison._replace(effect="signal")
        world.poisons[request.sampling.seed] = poison
        if place == "intake" and request.extras.images:
            world.poisons[request.extras.images[0].key] = poison
        world.record("poison request", poison[1:])
        self._caller.submit(request)

    def abort(self):
        """Aborts a sequence, which may have ended already."""
        self._caller.abort([self._pick_sequence()])

    def pause(self):
        """Stops reading a sequence for a while."""
        world = self._world
        sequence_ids = [self._pick_sequence()]
        world.record("pause", sequence_ids)
        world.front.pause(sequence_ids, True)
        self._plan(world.pick((0.002, 0.05, 0.5)) * world.random.random(), self._resume, sequence_ids)

    def _resume(self, sequence_ids):
        # An update must not wait for a slow reader, so this reader waits for the update.
        if any(call.kind in ("update", "sleep") for call in self._caller.calls.values()):
            self._plan(1.0, self._resume, sequence_ids)
        else:
            self._world.log("** resume", sequence_ids)
            self._world.front.pause(sequence_ids, False)

    def update(self):
        world = self._world
        self._num_updates += 1
        number = self._num_updates
        flaw = world.pick(_FLAWS)
        if flaw:
            world.log("** the next update", flaw)
            world.disk.flaws[number] = flaw
        staged = FakeStaged(world.disk, number, is_checkpoint=world.chance(0.3))
        version = f"step-{number}" if world.chance(0.3) else None
        self._caller.call(AdminCall("update", staged, version, aborts=world.chance(0.3)))

    def sleep(self):
        world = self._world
        has_weights, has_cache = world.pick(((False, False), (False, False), (False, None), (None, False)))
        self._caller.call(AdminCall("sleep", has_weights=has_weights, has_cache=has_cache, aborts=world.chance(0.3)))
        if world.chance(0.3):
            self._plan(0.1 * world.random.random(), self.wake, None)
        self._plan(0.3 * world.random.random(), self.wake)

    def wake(self, has_cache=True):
        self._caller.call(AdminCall("wake", has_weights=True, has_cache=has_cache))

    def flush(self):
        self._caller.call(AdminCall("flush"))

    def add(self):
        stage = self._world.pick(("worker", "worker", "prefill", "decode", "encode"))
        self._caller.call(AdminCall("add", target=stage))

    def drain(self):
        """Drains a replica, which may have gone already."""
        world = self._world
        call = AdminCall("drain", target=world.pick(world.replica_names))
        self._caller.call(call)

    # What goes wrong.

    def kill(self):
        world = self._world
        child = self._pick_child()
        if child:
            world.note_failure(child.replica, "kill", child)
            child.kill()
            if world.chance(0.5):
                self._plan(0.4 * world.random.random(), self._send_stale_text)

    def freeze(self):
        world = self._world
        child = self._pick_child()
        if child:
            seconds = world.pick((0.3, 1.5, 5.0, None, None) if world.watchdog_timeout else (0.3, 5.0))
            world.note_failure(child.replica, "freeze", child, seconds)
            child.freeze(world.chance(0.8), seconds)

    def break_restart(self):
        """Kills a child, and makes the next few attempts to start one fail."""
        world = self._world
        if world.chance(0.5):
            world.spawn_failures += [world.chance(0.7) for _ in range(3)]
        else:
            world.load_failures += world.pick((1, 1, 2))
        self.kill()

    def cut_link(self):
        child = self._pick_child()
        if isinstance(child, FakeWorker):
            child.cut_link()

    def _send_stale_text(self):
        world = self._world
        detokenizers = [child for child in world.children if isinstance(child, FakeDetokenizer) and child.is_ready]
        if world.stale_pieces and detokenizers:
            world.record("stale text")
            world.pick(detokenizers).send_stale(world.stale_pieces)
            world.stale_pieces = []

    def _pick_child(self):
        running = [child for child in self._world.children if child.is_running]
        return self._world.pick(running) if running else None

    def _pick_sequence(self):
        world = self._world
        live = list(self._caller.sequences)
        return world.pick(live if live and world.chance(0.9) else range(self._num_sequences))

    def _new_request(self, may_stop_early=True):
        world = self._world
        self._num_requests += 1
        seed = self._num_requests
        # Prompts share prefixes, and the longer ones fill some blocks.
        prompt = [world.pick((1, 2, 3))] * world.pick((3, 20, 40, 70))
        extras = NO_EXTRAS
        if world.has_vision and world.chance(0.6):
            prompt[:2] = [model.IMAGE_TOKEN] * 2
            key = b"image %d" % (world.pick((-1, -2)) if may_stop_early else seed)
            extras = ModelExtras(images=(Image(key, b"", 0, 2),))
        text = _PLAIN_TEXT
        if may_stop_early and world.chance(0.35):
            stop = (world.pick(model.STOP_STRINGS), world.pick(model.STOP_STRINGS))
            text = TextOptions(stop=stop, include_stop_str_in_output=world.chance(0.3))
        sampling = Sampling(
            seed=seed,
            max_tokens=1 if world.is_pooling else world.pick((1, 2, 3, 4, 5, 6, 9)),
            stop_token_ids=(model.EOS,) if may_stop_early and world.chance(0.5) else (),
            prompt_logprobs=0 if world.chance(0.05) else None,
        )
        num_choices = 1 if world.is_pooling else world.pick((1, 1, 1, 1, 2, 3))
        choices = [Choice(self._num_sequences + index, index) for index in range(num_choices)]
        self._num_sequences += num_choices
        return Request(
            prompt_token_ids=prompt,
            choices=choices,
            sampling=sampling,
            text=text,
            priority=world.pick((0, 0, 0, 1, -1)),
            extras=extras,
            session=world.pick(("", "", "", "", "first", "second")),
        )
