"""Keeps one plugin's processes running, with the same watchdog, back-off and limit on restarts as an engine's."""

import functools
import itertools
import logging
import shutil
import threading
import time
from typing import Any, NamedTuple

from continuo.configs.errors import EngineError, UnavailableError, unknown_name
from continuo.configs.hosting import ModelEntry, StageEntry
from continuo.configs.pins import PinnedParameter
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator.children import FAILED_LOAD_WEIGHT, Child, Fault, Patience, restart_delay
from continuo.engine.orchestrator.folders import private_folder, restore_folder
from continuo.engine.orchestrator.launching import LocalProcess
from continuo.engine.orchestrator.plugin_jobs import Desk, Job, Jobs
from continuo.engine.orchestrator.pump import Pump, Readers
from continuo.engine.orchestrator.reports import BusyShare
from continuo.engine.orchestrator.sockets import SocketFactory
from continuo.managers.control_messages import (
    CallDone,
    CallReply,
    GrantCredit,
    LoadPlugin,
    ReleaseTransfer,
    StartCall,
    TransferDone,
    Usage,
)
from continuo.managers.metrics import STAGE_COUNTERS, STAGE_GAUGES
from continuo.managers.plugins import Category

logger = logging.getLogger(__name__)

_SOUND_AFTER_S = 60.0


class _Cancel(NamedTuple):
    job: Job


class _Read(NamedTuple):
    job: Job
    weight: int


class _Worker:
    def __init__(self, name: str, stage: int, setup: LoadPlugin) -> None:
        self.desk, self.setup, self.busy = Desk(name, stage, self._send), setup, BusyShare()
        self.child: Child | None = None
        self.failures, self.respawn_at, self.ready_at = 0, 0.0, 0.0

    @property
    def usage(self) -> Usage:
        return child.usage if (child := self.child) else Usage()

    @property
    def compute_s(self) -> float:
        return self.desk.totals.get("compute_seconds_total", 0) + self.usage.compute_s

    def _send(self, message: StartCall | GrantCredit | ReleaseTransfer) -> None:
        if self.child and self.desk.is_ready:
            self.child.send(message)


class PluginPool:
    """`submit`, `mark_read`, `cancel`, `close` and what only reads are safe from any thread."""

    def __init__(
        self,
        entry: ModelEntry,
        category: Category,
        settings: EngineSettings,
        pinned: dict[str, dict[str, PinnedParameter]],
    ) -> None:
        """`pinned` has each stage's models."""
        for name in entry.stages.keys() - set(category.stages):
            raise ValueError(unknown_name("stage", name, category.stages))
        self._settings, self._workers = settings, list[_Worker]()
        for index, stage in enumerate(category.stages or [""]):
            for number in range(entry.stages.get(stage, StageEntry()).workers or entry.workers):
                name = " ".join(filter(None, [entry.name, stage])) + f"-{number}"
                setup = LoadPlugin(entry, stage, number, settings.transfer_timeout, pinned[stage])
                self._workers.append(_Worker(name, index, setup))
        self._jobs = Jobs([worker.desk for worker in self._workers], bool(category.stages))
        self._pump, self._serials, self._began = Pump(), itertools.count(), time.monotonic()
        self._longest_load_s, self._has_loaded = entry.load_timeout, False
        self._open: set[Job] = set()
        self.changes = self.restarts = 0
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="continuo-plugin", daemon=True)
        self._thread.start()

    @property
    def status(self) -> str:
        if self.failure or not self._has_loaded:
            return "failed" if self.failure else "starting"
        ready = {worker.desk.stage for worker in self._workers if worker.desk.is_ready}
        return "ok" if len(ready) == len(self._jobs.waiting) else "recovering"

    def submit(self, job: Job) -> None:
        """Follow it with `cancel`, whatever happens."""
        self._open.add(job)
        self._pump.send(job)
        if self.failure:
            job.tell(UnavailableError(self.failure))

    def mark_read(self, job: Job, weight: int) -> None:
        self._pump.send(_Read(job, weight))

    def cancel(self, job: Job) -> None:
        self._open.discard(job)
        self._pump.send(_Cancel(job))

    def close(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._pump.stop()
        self._thread.join()

    def processes(self) -> list[dict[str, Any]]:
        return [{"role": child.name, "pid": child.pid} for worker in self._workers if (child := worker.child)]

    def workers(self) -> list[dict[str, Any]]:
        return list(map(self._describe, self._workers))

    def readers(self) -> Readers:
        return {child.control.socket: child.read_control for worker in self._workers if (child := worker.child)}

    def apply(self, command: Job | _Read | _Cancel) -> None:
        if isinstance(command, _Read):
            return self._jobs.mark_read(*command)
        self._jobs.add(command) if isinstance(command, Job) else self._jobs.remove(command.job)

    def check(self) -> None:
        now, patience = time.monotonic(), Patience(self._settings.watchdog_timeout, self._longest_load_s, 0)
        for worker in self._workers:
            worker.busy.mark(worker.compute_s)
            if worker.child and (fault := worker.child.fault(patience, has_order=False)):
                self._recover(worker, worker.child, fault)
            elif not worker.child and now >= worker.respawn_at:
                self._spawn(worker)
            elif worker.desk.is_ready and now - worker.ready_at > _SOUND_AFTER_S:
                worker.failures = 0

    def dispatch(self) -> None:
        for worker in self._workers:
            if worker.child and worker.child.ready and not worker.desk.is_ready:
                worker.desk.is_ready, worker.ready_at = True, time.monotonic()
            self._take_news(worker)
        if not self._has_loaded and all(worker.desk.is_ready for worker in self._workers):
            self._has_loaded = True
            self._longest_load_s = 10 * max(time.monotonic() - self._began, self._settings.watchdog_timeout)
        self._jobs.dispatch()

    def _run(self) -> None:
        self._folder = private_folder()
        self._links = SocketFactory(self._folder)
        try:
            self.check()
            self._pump.run(self)
        except Exception as error:
            self.failure = self.failure or (str(error) if isinstance(error, EngineError) else repr(error))
        finally:
            for job in self._open.copy():
                job.tell(UnavailableError(self.failure or "the model is closed"))
            for worker in self._workers:
                child, worker.child = worker.child, None
                if child:
                    child.stop(self._folder)
            self._links.close()
            self._pump.close()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _take_news(self, worker: _Worker) -> None:
        if not (child := worker.child):
            return
        news, child.news, totals = child.news, [], worker.desk.totals
        for message in news:
            if isinstance(message, TransferDone):
                totals["transfer_seconds_total"] += message.transfer_s
                totals["transfer_bytes_total"] += message.size
                totals["transfer_failures_total" if message.error else "transfers_total"] += 1
            elif isinstance(message, CallReply | CallDone):
                worker.failures = 0
                self._jobs.note(worker.desk, message)

    def _spawn(self, worker: _Worker) -> None:
        restore_folder(self._folder)
        serial = next(self._serials)
        start = functools.partial(LocalProcess, "plugin", serial, folder=self._folder)
        worker.child = Child(worker.desk.name, "plugin", serial, self._links, None, start)
        worker.child.send(worker.setup)
        self.changes += 1
        self.restarts += bool(worker.respawn_at)

    def _recover(self, worker: _Worker, child: Child, fault: Fault) -> None:
        if not self._has_loaded and fault.text:
            raise EngineError(fault.text if fault.is_bad_input else fault.report)
        if not self._has_loaded and time.monotonic() - self._began > self._longest_load_s:
            raise EngineError(f"{fault.cause} (load_timeout)")
        if worker.failures >= self._settings.max_restarts:
            raise EngineError(f"{fault.cause}; restarts have not helped (--max-restarts)")
        logger.warning("%s; restarting it (calls to run again: %d)", fault.report, len(worker.desk.jobs))
        self._take_news(worker)
        worker.respawn_at = time.monotonic() + restart_delay(worker.failures)
        # A call that brings it down has only so many attempts, and must not use up the model's.
        is_failed_load = not child.ready and bool(fault.text or not self._has_loaded)
        worker.failures += 0 if worker.desk.jobs else FAILED_LOAD_WEIGHT if is_failed_load else 1
        worker.desk.totals["compute_seconds_total"], worker.child = worker.compute_s, None
        self._jobs.lose(worker.desk, fault.cause)
        self.changes += 1
        child.stop(self._folder)

    def _describe(self, worker: _Worker) -> dict[str, Any]:
        desk, usage = worker.desk, worker.usage
        status = "ok" if desk.is_ready else "recovering" if worker.respawn_at else "starting"
        figures = {name: desk.totals.get(name, 0) for name in (*STAGE_GAUGES, *STAGE_COUNTERS)}
        figures |= {
            "running": len(desk.jobs),
            "waiting": len(self._jobs.waiting[desk.stage]),
            "busy": worker.busy.value,
        }
        figures |= {"memory_bytes": usage.memory_bytes, "slots_in_use": usage.slots_in_use}
        about = {"name": desk.name, "stage": worker.setup.stage or worker.setup.entry.category, "status": status}
        return about | figures | {"compute_seconds_total": worker.compute_s}
