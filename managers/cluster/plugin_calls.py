"""The policy for one plugin: it keeps the plugin's processes running, and its calls moving through them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError, EngineError, unknown_name
from continuo.configs.model_entry import ModelEntry, StageEntry
from continuo.configs.pins import PinnedParameter
from continuo.managers.cluster.events import ChildEvent, ChildMessage, Fatal, ProcessAction, Tick
from continuo.managers.cluster.plugin_queue import CallOutput, PluginCalls, PluginWorker
from continuo.managers.cluster.restarts import (
    RESTARTS_SPENT,
    Fault,
    RestartPolicy,
    Timeouts,
    Watchdog,
    WatchedChild,
    find_fault,
    reload_timeout,
)
from continuo.managers.cluster.stats import BusyShare
from continuo.managers.control_messages import Ready, Usage
from continuo.managers.metrics import STAGE_COUNTERS, STAGE_GAUGES
from continuo.managers.plugin_messages import CallDone, CallReply, LoadPlugin, TensorsFetched

logger = logging.getLogger(__name__)


class SubmitCall(msgspec.Struct, frozen=True):
    """A caller's request. Call ids start at 0 and rise."""

    call_id: int
    request: bytes


class MarkRead(msgspec.Struct, frozen=True):
    """The caller has read replies that cost this much."""

    call_id: int
    num_bytes: int


class CancelCall(msgspec.Struct, frozen=True):
    """The caller has left."""

    call_id: int


class PluginStatus(msgspec.Struct, frozen=True):
    """What other threads may know of a plugin."""

    state: Literal["starting", "ok", "recovering"] = "starting"
    restarts: int = 0
    workers: tuple[Mapping[str, Any], ...] = ()  # each one's figures, as /server_info shows them


PluginEvent = SubmitCall | MarkRead | CancelCall | ChildEvent | Tick
PluginAction = ProcessAction | CallOutput | Fatal


@dataclass(eq=False)
class _Supervised:
    """A worker, with what it takes to watch and restart its process."""

    worker: PluginWorker
    setup: LoadPlugin
    policy: RestartPolicy
    child: WatchedChild | None = None
    busy: BusyShare | None = None

    @property
    def is_ready(self) -> bool:
        return self.worker.ready_child is not None

    @property
    def usage(self) -> Usage:
        return self.child.usage if self.child else Usage()

    @property
    def compute_s(self) -> float:
        return self.worker.totals["compute_seconds_total"] + self.usage.compute_s


class PluginController:
    """Takes events and returns actions, with an engine's watchdog, back-off and restart limit."""

    def __init__(
        self,
        entry: ModelEntry,
        stages: tuple[str, ...],
        settings: EngineSettings,
        pinned: Mapping[str, dict[str, PinnedParameter]],
    ) -> None:
        """Plans the workers of each of the category's `stages`, and starts none.

        `pinned` has each stage's models, under "" if there are no stages.
        """
        for name in entry.stages:
            if name not in stages:
                raise BadInputError(unknown_name("stage", name, stages))
        self._supervised: list[_Supervised] = []
        for index, stage in enumerate(stages or [""]):
            prefix = f"{entry.name} {stage}" if stage else entry.name
            for number in range(entry.stages.get(stage, StageEntry()).workers or entry.workers):
                worker = PluginWorker(f"{prefix}-{number}", index)
                setup = LoadPlugin(entry, stage, number, settings.transfer_timeout, pinned[stage])
                self._supervised.append(_Supervised(worker, setup, RestartPolicy(settings.max_restarts)))
        self._actions: list[PluginAction] = []
        self._watchdog = Watchdog(self._actions.append)
        workers = [supervised.worker for supervised in self._supervised]
        self._calls = PluginCalls(workers, bool(stages), self._actions.append)
        self._timeouts = Timeouts(settings.watchdog_timeout, entry.load_timeout)
        self._began_at: float | None = None
        self._has_loaded = False
        self._restarts_of_removed = 0
        self._status: PluginStatus | None = None  # None once it is out of date

    def handle(self, events: list[PluginEvent], now: float) -> list[PluginAction]:
        if self._began_at is None:
            self._began_at = now
        for event in events:
            if isinstance(event, SubmitCall):
                self._calls.add(event.call_id, event.request, now)
            elif isinstance(event, MarkRead):
                self._calls.mark_read(event.call_id, event.num_bytes)
            elif isinstance(event, CancelCall):
                self._calls.cancel(event.call_id)
            elif isinstance(event, Tick):
                for supervised in self._supervised.copy():
                    self._check(supervised, event, now)
            elif (child := self._watchdog.observe(event, now)) and isinstance(event, ChildMessage):
                self._receive(child, event.message, now)
            if not (isinstance(event, ChildMessage) and isinstance(event.message, CallReply)):  # replies are many
                self._status = None
        if not self._has_loaded and all(supervised.is_ready for supervised in self._supervised):
            self._has_loaded = True
            loading = reload_timeout(now - self._began_at, self._timeouts.silence)
            self._timeouts = self._timeouts._replace(loading=loading)
        self._calls.dispatch(now)
        actions = self._actions.copy()
        self._actions.clear()
        return actions

    def status(self) -> PluginStatus:
        if self._status is None:
            restarts = self._restarts_of_removed + sum(supervised.policy.restarts for supervised in self._supervised)
            self._status = PluginStatus(self._state(), restarts, tuple(map(self._describe, self._supervised)))
        return self._status

    def _receive(self, child: WatchedChild, message: object, now: float) -> None:
        supervised = next(supervised for supervised in self._supervised if supervised.child is child)
        worker = supervised.worker
        if isinstance(message, CallReply):
            supervised.policy.record_progress()
            self._calls.record_reply(worker, message)
        elif isinstance(message, CallDone):
            supervised.policy.record_progress()
            self._calls.record_done(worker, message, now)
        elif isinstance(message, TensorsFetched):
            worker.totals["transfer_seconds_total"] += message.seconds
            worker.totals["transfer_bytes_total"] += message.size
            worker.totals["transfer_failures_total" if message.has_failed else "transfers_total"] += 1
        elif isinstance(message, Ready):
            worker.ready_child = child.id
            supervised.policy.record_ready(now)

    def _check(self, supervised: _Supervised, tick: Tick, now: float) -> None:
        """Starts a worker's process if it is due, or replaces it if it has died or hung."""
        supervised.busy = supervised.busy or BusyShare(now)
        supervised.busy.mark(supervised.compute_s, now)
        if supervised.child is None:
            if supervised.policy.is_due(now):
                supervised.policy.record_start()
                supervised.child = self._watchdog.spawn("plugin", supervised.worker.name, now)
                self._watchdog.send(supervised.child, supervised.setup)
        elif fault := find_fault([supervised.child], self._timeouts, tick, now):
            if reason := self._reason_to_stop(supervised, fault, now):
                self._actions.append(Fatal(EngineError(reason)))
            else:
                self._recover(supervised, fault, now)
        elif not supervised.worker.calls:
            supervised.policy.record_idle(now)

    def _reason_to_stop(self, supervised: _Supervised, fault: Fault, now: float) -> str | None:
        """Returns why the whole model has failed, or None if it can go on."""
        assert self._began_at is not None
        if not self._has_loaded and fault.text:
            return fault.text if fault.is_bad_input else fault.report
        if not self._has_loaded and now - self._began_at > self._timeouts.loading:
            return f"{fault.cause} (load_timeout)"
        stage_size = sum(other.worker.stage == supervised.worker.stage for other in self._supervised)
        has_substitute = self._has_loaded and stage_size > 1
        if supervised.policy.is_exhausted(fault) and not has_substitute:
            return fault.cause + RESTARTS_SPENT
        return None

    def _recover(self, supervised: _Supervised, fault: Fault, now: float) -> None:
        worker = supervised.worker
        policy = supervised.policy
        gives_up = policy.is_exhausted(fault)
        plan = f"{RESTARTS_SPENT}; going on without it" if gives_up else "; restarting it"
        logger.warning("%s%s (calls to run again: %d)", fault.report, plan, len(worker.calls))
        worker.totals["compute_seconds_total"] = supervised.compute_s
        supervised.child = None
        self._watchdog.kill(fault.child)
        culprit_crashes = self._calls.record_crash(worker, fault.cause, now)
        if gives_up:
            self._restarts_of_removed += policy.restarts
            self._supervised.remove(supervised)
            self._calls.remove_worker(worker)
            return
        if not self._has_loaded and not fault.child.ready:  # such as a model that is too large for the memory
            fault = fault._replace(is_failed_load=True)
        policy.record_failure(fault, [fault.child], now)
        # A dropped call's crashes count as one, so that a few such calls cannot use up a sound plugin's restarts.
        policy.merge_failures(culprit_crashes)

    def _state(self) -> Literal["starting", "ok", "recovering"]:
        if not self._has_loaded:
            return "starting"
        stages = {supervised.worker.stage for supervised in self._supervised}
        ready_stages = {supervised.worker.stage for supervised in self._supervised if supervised.is_ready}
        return "ok" if ready_stages == stages else "recovering"

    def _describe(self, supervised: _Supervised) -> dict[str, Any]:
        worker = supervised.worker
        if supervised.is_ready:
            status = "ok"
        elif supervised.policy.failures or supervised.policy.failed_at is not None:
            status = "recovering"
        else:
            status = "starting"
        return {
            "name": worker.name,
            "stage": supervised.setup.stage or supervised.setup.entry.category,
            "status": status,
            **{name: worker.totals.get(name, 0) for name in (*STAGE_GAUGES, *STAGE_COUNTERS)},
            "running": len(worker.calls),
            "waiting": self._calls.num_waiting(worker.stage),
            "busy": supervised.busy.value if supervised.busy else 0.0,
            "memory_bytes": supervised.usage.memory_bytes,
            "slots_in_use": supervised.usage.slots_in_use,
            "compute_seconds_total": supervised.compute_s,
        }
