"""Keeps the workers running, and keeps every accepted request on its way through them."""

import logging
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import zmq
from msgspec.structs import replace

from continuo.configs.derived import stage_sizes
from continuo.configs.errors import EngineError, InvalidRequestError, unknown_name
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.base import AddWorker, Command, DrainWorker, Listener
from continuo.engine.orchestrator.children import Fault, Patience
from continuo.engine.orchestrator.crew import Crew, Site
from continuo.engine.orchestrator.dispatcher import Dispatcher
from continuo.engine.orchestrator.launching import Launcher, LocalLauncher
from continuo.engine.orchestrator.ledger import Entry, Ledger
from continuo.engine.orchestrator.pump import Readers
from continuo.engine.orchestrator.reports import Reports
from continuo.engine.orchestrator.roster import Roster, settle
from continuo.engine.orchestrator.sockets import Receiver, SocketFactory
from continuo.engine.orchestrator.steward import Steward
from continuo.engine.orchestrator.suspects import Suspects
from continuo.managers.control_messages import LoadModel, LoadTokenizer, SetWorkerState
from continuo.managers.messages import Abort, Submit, TextBatch
from continuo.managers.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_SOUND_AFTER_S = 60.0  # without a failure, even if there was no work to prove it
_TRIALS_WAIT_S = 30.0  # for their worker to come back
_FOR_EVER = float("inf")


class Supervisor:
    def __init__(self, settings: EngineSettings, folder: Path, listener: Listener) -> None:
        self._settings, self._listener, self._began = settings, listener, time.monotonic()
        launcher: Launcher = LocalLauncher(settings, folder)
        if settings.distributed_executor_backend == "ray":
            from continuo.engine.orchestrator.ray_launcher import RayLauncher

            launcher = RayLauncher(settings)
        self.site = Site(folder, SocketFactory(folder, launcher.network), launcher)
        self.roster, self._reports = Roster(settings, self.site), Reports()
        self.max_model_len = 0  # known once the first workers have loaded
        self.is_recovering = False
        self.restarts = 0
        self._longest_load_s = _FOR_EVER

    def load(self, model: LoadModel, tokenizer: LoadTokenizer, vocabulary: Vocabulary) -> None:
        settings, self._began = self._settings, time.monotonic()
        isolates = not settings.enable_prefix_caching and "prefill" in stage_sizes(settings)
        self._model = replace(model, settings=replace(settings, enable_prefix_caching=True) if isolates else settings)
        self._tokenizer, self.ledger = tokenizer, Ledger(vocabulary)
        self.steward = Steward(self.ledger, model.state, self.roster.files_in_use)
        self._suspects = Suspects(self.ledger, settings.max_num_seqs)
        self._dispatcher = Dispatcher(self.ledger, settings, model.description.shape, isolates)
        for crew in self.roster.crews.values():
            crew.set_up(self._model, tokenizer)

    @property
    def changes(self) -> int:
        return self.site.changes

    def readers(self) -> Readers:
        readers: Readers = {}
        for crew in self.roster.crews.values():
            readers |= {child.control.socket: child.read_control for child in crew.children}
            if crew.detokenizer and (text := crew.detokenizer.text):
                readers[text.socket] = partial(self._deliver, crew, text)
        return readers

    def apply(self, command: Command) -> None:
        if isinstance(command, AddWorker):
            self._add(command)
        elif isinstance(command, DrainWorker):
            self._drain(command)
        else:
            self.steward.apply(command)

    def check(self) -> None:
        now, settings = time.monotonic(), self._settings
        for crew in self.roster.crews.values():
            # While others serve, one whose node has gone waits for another for as long as that takes.
            may_wait = self.max_model_len and self.roster.serving and crew not in self.roster.joining
            placing_s = _FOR_EVER if may_wait else settings.placement_timeout
            if found := crew.fault(Patience(settings.watchdog_timeout, self._longest_load_s, placing_s)):
                child, fault = found
                self._recover(crew, child.role, fault, is_failed_load=bool(fault.text and not child.ready))
            elif not crew.is_whole and now >= crew.respawn_at:
                self._respawn(crew)
            elif crew.is_ready and now - crew.ready_at > _SOUND_AFTER_S and not self.ledger.placed_at[crew.name]:
                crew.failures = 0
        self._dispatcher.handovers.sweep()
        self._reports.tick(self.roster.crews.values())

    def dispatch(self) -> None:
        crews, steward, dispatcher = self.roster.crews, self.steward, self._dispatcher
        news = [(crew, moved) for crew in crews.values() for moved in crew.take_news()]
        if not (self.max_model_len or self._begin_serving()):
            return
        self._gather_verdicts()
        steward.advance()
        able = [own for own in crews.values() if own.is_ready and own.state is steward.state and not own.is_draining]
        suspect = self._suspects.hold_court([own.name for own in crews.values() if _may_hold_trials(own)])
        court = crews.get(self._suspects.court or "")
        dispatcher.use([own for own in able if own is not court])
        for crew, moved in news:
            crew.failures = 0 if crew.stage == "encode" and not moved.error else crew.failures
            dispatcher.handovers.note(crew, moved)
        dispatcher.handovers.take_up_read_prompts()
        if steward.order:  # so that nothing is held when the workers get it
            dispatcher.handovers.sweep()
        dispatcher.dispatch(crews, self._suspects.unsuspected())
        if suspect and court and court in able:  # it runs whole in one place, so that a failure there is its own
            court.send(Submit([self.ledger.place([suspect], court.name)]))
        for crew in crews.values():
            before = crew.state
            crew.follow(steward.order, steward.state)
            if crew.state is not before:
                dispatcher.placement.forget(crew.name)
                steward.prune_if_idle()  # it may have been the last to need some weights
        if endings := self.ledger.take_endings():
            self._listener.deliver(TextBatch(endings))
        self._finish_scaling()
        self.is_recovering = all(own is court for own in self.roster.serving)

    def workers(self) -> list[dict[str, Any]]:
        """Safe from another thread."""
        inbound: defaultdict[Crew, list[Entry]] = defaultdict(list)
        for handover in list(self._dispatcher.handovers.open.values()):
            if not handover.has_arrived and (handover.target or handover.source.stage == "encode"):
                inbound[handover.target or handover.source] += handover.entries + handover.followers
        return [
            self._reports.describe(crew, list(self.ledger.placed_at.get(name, {}).values()), inbound[crew])
            for name, crew in self.roster.crews.items()
        ]

    def stop(self) -> None:
        for crew in self.roster.crews.values():
            self.roster.dismiss(crew, EngineError("the engine is closed"))
        self.site.links.close()

    def _begin_serving(self) -> bool:
        crews = self.roster.crews.values()
        if not all(crew.is_ready for crew in crews):
            return False
        lengths = [ready.max_model_len for crew in crews if (ready := crew.ranks[0].ready) and crew.stage != "encode"]
        # Requests are accepted for this length, so a later worker must not settle for less.
        self._model.settings = replace(self._model.settings, max_model_len=min(lengths))
        self._longest_load_s = 10 * max(time.monotonic() - self._began, self._settings.watchdog_timeout)
        self.max_model_len = min(lengths)
        return True

    def _deliver(self, crew: Crew, text: Receiver) -> None:
        batch = self.ledger.record(text.receive(), crew.name)
        if crew.failures and any(
            own.token_id is not None or (own.ending and own.ending.vector) for own in batch.pieces
        ):
            crew.failures = 0
        self._listener.deliver(self._reports.add(crew, batch))

    def _gather_verdicts(self) -> None:
        """An order is settled by every worker that is ready. The others catch up when they are."""
        order, ready = self.steward.order, [crew for crew in self.roster.crews.values() if crew.is_ready]
        for crew in ready:
            given, verdict = crew.verdict or (None, None)
            if (
                verdict
                and verdict.error
                and isinstance(given, SetWorkerState)
                and given is not order
                and given.state is crew.state
            ):
                crew.fail(f"{crew.name} could not catch up with the others: {verdict.error}")
        verdicts = [crew.verdict[1] for crew in ready if crew.verdict and crew.verdict[0] is order]
        if len(verdicts) == len(ready) and any(crew.stage != "encode" for crew in ready):
            self.steward.answer(max(verdicts, key=lambda verdict: (bool(verdict.error), len(verdict.needed))))

    def _add(self, command: AddWorker) -> None:
        if command.stage == "encode" and not self._model.description.shape.vision:
            return settle(
                command.done, InvalidRequestError("an encode worker needs a model that takes images", "stage")
            )
        if command.stage == "prefill" and not self._model.settings.enable_prefix_caching:
            cause = "without prefix caching, a prefill worker can be added only to an engine that began with one"
            return settle(command.done, InvalidRequestError(cause, "stage"))
        self.roster.joining[self.roster.hire(command.stage)] = command.done

    def _drain(self, command: DrainWorker) -> None:
        if not (crew := self.roster.crews.get(command.name)):
            return settle(
                command.done, InvalidRequestError(unknown_name("worker", command.name, self.roster.crews), "name")
            )
        if not self.roster.has_substitute(crew) or self.roster.serving == [crew]:
            return settle(command.done, InvalidRequestError(f"{crew.name} is the last that can generate", "name"))
        crew.is_draining = True
        self.roster.leaving.setdefault(crew, []).append(command.done)

    def _finish_scaling(self) -> None:
        roster, handovers = self.roster, self._dispatcher.handovers
        for crew in [crew for crew in roster.joining if crew.is_ready]:
            settle(roster.joining.pop(crew), crew.name)
        for crew in [crew for crew in roster.leaving if not self.ledger.placed_at[crew.name]]:
            if not any(crew in (own.source, own.target) for own in handovers.open.values()):
                self._listener.deliver(self._reports.lose(crew, with_ranks=True))
                self._dismiss(crew)

    def _respawn(self, crew: Crew) -> None:
        is_restart = bool(crew.failures)
        try:
            crew.spawn()
            crew.set_up(replace(self._model, state=self.steward.state), self._tokenizer)
        except (OSError, zmq.ZMQError) as error:  # such as no memory to fork with
            cause = f"a child process could not be started: {error}"
            self._recover(crew, "detokenizer" if crew.state else "worker", Fault(cause, cause), is_failed_load=False)
        self.restarts += is_restart

    def _recover(self, crew: Crew, role: str, fault: Fault, is_failed_load: bool) -> None:
        error = ValueError(fault.text) if fault.is_bad_input else EngineError(fault.report)
        if not self.max_model_len:
            raise error
        spent = "; restarts have not helped (--max-restarts)" if crew.failures else ""
        gives_up = crew.failures >= self._settings.max_restarts or crew in self.roster.joining or crew.is_draining
        if gives_up and not self.roster.has_substitute(crew):
            raise EngineError(f"{fault.cause}{spent}")
        plan = f"{spent}; going on without it" if gives_up else "; restarting it"
        logger.warning("%s%s (sequences to resume: %d)", fault.report, plan, len(self.ledger.placed_at[crew.name]))
        with_ranks = role == "worker" or gives_up
        culprit = self._suspects.strike(crew.name, fault.last_heard) if fault.may_be_caused_by_request else None
        held = self.ledger.unplace_all(crew.name)
        if culprit:
            logger.error("dropping a request that keeps bringing the %s down", role)
            self._suspects.convict(culprit, fault.cause)
        self.is_recovering |= not self.roster.has_substitute(crew)
        self._dispatcher.handovers.lose(crew)
        self._listener.deliver(self._reports.lose(crew, with_ranks))
        if gives_up:
            return self._dismiss(crew, error)
        if with_ranks:
            self._dispatcher.placement.forget(crew.name)
            self.steward.lose_worker(fault.cause)
        crew.retire(with_ranks)
        crew.send(Abort(held))
        crew.back_off(is_failed_load)

    def _dismiss(self, crew: Crew, failure: Exception | None = None) -> None:
        self._dispatcher.placement.forget(crew.name)
        self.ledger.placed_at.pop(crew.name, None)
        self.roster.dismiss(crew, failure)


def _may_hold_trials(crew: Crew) -> bool:
    is_near = crew.is_ready or time.monotonic() - crew.failed_at < _TRIALS_WAIT_S
    return is_near and crew.stage != "encode" and not crew.is_draining
