"""A plugin's calls on their way through its stages. It has no socket: it is told what happened, and says what to send.

A stage's tensors stay on its dock until the next stage has finished, so a failed stage alone is run again. If they
are lost too, the call begins anew. Either way, replies that were delivered are not delivered again.
"""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.managers.control_messages import (
    CallDone,
    CallReply,
    GrantCredit,
    ReleaseTransfer,
    StartCall,
    TensorHandle,
    weight_of,
)

MOST_ATTEMPTS = 3
MOST_UNREAD_BYTES = 1 << 20  # of one call; then it waits for its caller
_CALLS_AT_ONCE = 8  # on one worker, where there are no stages
_WAITING_FOR_A_WORKER = 2  # then the stage before it takes no more


@dataclass(eq=False)
class Desk:
    """One worker, as the jobs see it."""

    name: str
    stage: int
    send: Callable[[StartCall | GrantCredit | ReleaseTransfer], None]
    is_ready: bool = False
    jobs: dict[int, "Job"] = field(default_factory=dict)  # by shipment
    totals: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass(eq=False)
class Job:
    request: bytes
    tell: Callable[[bytes | Exception | None], object]  # a reply, or how it ended
    arrival: int = 0
    stage: int = 0
    delivered: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))  # by stage
    unread: int = 0  # the weight of replies
    failures: int = 0
    running: tuple[Desk, int] | None = None
    parcel: tuple[Desk, TensorHandle] | None = None
    since: float = field(default_factory=time.monotonic)

    @property
    def is_paused(self) -> bool:
        return self.unread >= MOST_UNREAD_BYTES


class Jobs:
    def __init__(self, desks: list[Desk], is_staged: bool) -> None:
        self._desks, self._at_once = desks, 1 if is_staged else _CALLS_AT_ONCE
        self.waiting: list[dict[Job, None]] = [{} for _ in range(desks[-1].stage + 1)]
        self._numbers = itertools.count()

    def add(self, job: Job) -> None:
        job.arrival = next(self._numbers)
        self.waiting[0][job] = None

    def remove(self, job: Job) -> None:
        """It frees whatever any stage holds of it."""
        self.waiting[job.stage].pop(job, None)
        if job.running:
            desk, transfer_id = job.running
            job.running = None
            del desk.jobs[transfer_id]
            desk.send(ReleaseTransfer(transfer_id))
        self._drop_parcel(job)

    def dispatch(self) -> None:
        for stage in reversed(range(len(self.waiting))):
            while self.waiting[stage] and not self._is_blocked(stage):
                job = next(iter(self.waiting[stage]))
                if not (desk := min(self._desks_for(job), key=lambda own: len(own.jobs), default=None)):
                    break
                del self.waiting[stage][job]
                job.running = desk, (transfer_id := next(self._numbers))
                desk.jobs[transfer_id] = job
                desk.totals["waiting_seconds_total"] += time.monotonic() - job.since
                room, parcel = MOST_UNREAD_BYTES - job.unread, job.parcel[1] if job.parcel else None
                desk.send(StartCall(transfer_id, job.request, job.delivered[stage], room, parcel))

    def mark_read(self, job: Job, weight: int) -> None:
        job.unread -= weight
        if job.running:
            job.running[0].send(GrantCredit(job.running[1], weight))

    def note(self, desk: Desk, news: CallReply | CallDone) -> None:
        if not (job := desk.jobs.get(news.transfer_id)):
            return
        if isinstance(news, CallReply):
            job.delivered[job.stage] += 1
            job.unread += weight_of(news.reply)
            job.tell(news.reply)
            return
        del desk.jobs[news.transfer_id]
        job.running = None
        if news.error and news.blame == "request":
            self._end(job, InvalidRequestError(news.error))
        elif news.error:
            self._retry(job, news.error, from_the_start=news.blame == "parcel")
        elif job.stage + 1 == len(self.waiting):
            desk.send(ReleaseTransfer(news.transfer_id))
            self._end(job, None)
        else:
            self._drop_parcel(job)
            job.stage, job.since, job.parcel = (
                job.stage + 1,
                time.monotonic(),
                (desk, news.parcel) if news.parcel else None,
            )
            self.waiting[job.stage][job] = None

    def lose(self, desk: Desk, cause: str) -> None:
        lost, desk.jobs, desk.is_ready = desk.jobs, {}, False
        busy = [job for job in lost.values() if not job.is_paused]
        for job in lost.values():
            job.running = None
            # A paused call can wake beside one that is being tried alone. So only a first failure is shared.
            self._retry(job, cause, from_the_start=False, is_blamed=busy == [job] or (job in busy and not job.failures))
        for job in self.all():
            if job.parcel and job.parcel[0] is desk and not job.running:  # one that runs may have fetched it already
                self._queue_again(job, from_the_start=True)

    def all(self) -> list[Job]:
        return [*itertools.chain(*self.waiting), *(job for desk in self._desks for job in desk.jobs.values())]

    def _desks_for(self, job: Job) -> list[Desk]:
        """A job that has failed runs alone, so that it takes no other down with it again."""

        def has_room(desk: Desk) -> bool:
            # One whose caller has stopped reading keeps no other waiting. A stage's callers always read.
            busy = [own for own in desk.jobs.values() if self._at_once == 1 or not own.is_paused]
            return len(busy) < (1 if job.failures or any(own.failures for own in busy) else self._at_once)

        return [desk for desk in self._desks if desk.stage == job.stage and desk.is_ready and has_room(desk)]

    def _is_blocked(self, stage: int) -> bool:
        workers = sum(desk.stage == stage + 1 for desk in self._desks)
        return bool(workers) and len(self.waiting[stage + 1]) >= _WAITING_FOR_A_WORKER * workers

    def _retry(self, job: Job, cause: str, from_the_start: bool, is_blamed: bool = True) -> None:
        job.failures += is_blamed
        if job.failures >= MOST_ATTEMPTS:
            return self._end(job, EngineError(f"this request failed {job.failures} times; the last time, {cause}"))
        self._queue_again(job, from_the_start or bool(job.parcel and not job.parcel[0].is_ready))

    def _queue_again(self, job: Job, from_the_start: bool) -> None:
        self.waiting[job.stage].pop(job, None)
        if from_the_start:
            self._drop_parcel(job)
            job.stage = 0
        job.since = time.monotonic()
        self.waiting[job.stage] = dict.fromkeys(sorted([job, *self.waiting[job.stage]], key=lambda own: own.arrival))

    def _end(self, job: Job, error: Exception | None) -> None:
        self.remove(job)
        job.tell(error)

    def _drop_parcel(self, job: Job) -> None:
        if job.parcel:
            job.parcel[0].send(ReleaseTransfer(job.parcel[1].transfer_id))
            job.parcel = None
