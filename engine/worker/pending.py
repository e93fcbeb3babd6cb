"""Takes requests in. One waits here while its images are encoded and its grammar compiles."""

import concurrent.futures
import itertools
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from continuo.configs.limits import IDLE_WAIT_S
from continuo.engine.worker.grammars import GrammarCompiler
from continuo.engine.worker.rank_group import SINGLE_RANK, RankGroup
from continuo.managers.messages import Choice, Finish, Request, TokenBatch
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Step, TokenMasks
from continuo.managers.structured.masker import GrammarMasker

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from continuo.engine.worker.vision.image_queue import ImageQueue


class PendingRequests:
    def __init__(
        self,
        scheduler: Scheduler,
        guide: GrammarMasker,
        compiler: GrammarCompiler,
        images: "ImageQueue | None" = None,
        peers: RankGroup = SINGLE_RANK,
    ) -> None:
        self._peers = peers
        self._scheduler, self._guide, self._compiler, self.images = scheduler, guide, compiler, images
        self._compiling: dict[concurrent.futures.Future[LLMatcher], dict[int, tuple[Request, Choice]]] = {}
        self._arrivals: dict[int, float] = {}  # of the sequences that have not run yet

    @property
    def has_work(self) -> bool:
        return bool(self._compiling or (self.images and self.images.has_work))

    def add(self, request: Request) -> None:
        self._arrivals |= dict.fromkeys((choice.sequence_id for choice in request.choices), time.monotonic())
        if self.images and request.extras.images:
            return self.images.add(request)
        self._compile(request)

    def abort(self, sequence_id: int) -> None:
        if self.images and (request := self.images.take(sequence_id)):
            self._scheduler.add(request)
        for waiting in self._compiling.values():
            if held := waiting.pop(sequence_id, None):
                self._scheduler.add(replace(held[0], choices=[held[1]]))  # so that its ending is reported as usual
        self._scheduler.abort(sequence_id)

    def admit_ready(self) -> None:
        is_idle = not (self._scheduler.has_work or self._compiling)
        for request, failure in self.images.advance(is_idle) if self.images else ():
            if failure:
                self._refuse(request, failure)
            else:
                self._compile(request)
        if not self._compiling:
            return
        if not self._scheduler.has_work:
            concurrent.futures.wait(self._compiling, IDLE_WAIT_S, concurrent.futures.FIRST_COMPLETED)
        done = self._peers.exchange([compiled.done() or not waiting for compiled, waiting in self._compiling.items()])
        for compiled in list(itertools.compress(self._compiling, map(all, zip(*done, strict=True)))):
            for request, choice in self._compiling.pop(compiled).values():
                if error := compiled.exception():
                    self._refuse(replace(request, choices=[choice]), f"the grammar is invalid: {error}")
                else:
                    self._admit(replace(request, choices=[choice]), compiled.result())

    def note_launch(self, step: Step) -> None:
        for admission in step.admissions:
            sequence_id = self._scheduler.running[admission.row].id
            if (arrival := self._arrivals.pop(sequence_id, None)) is not None:
                self._scheduler.report.queue_seconds[sequence_id] = time.monotonic() - arrival

    def masks(self, step: Step) -> TokenMasks | None:
        return self._guide.masks(step)

    def forget_ended(self, report: TokenBatch) -> None:
        # An id can be back already, after a recovery.
        ended = [sequence_id for sequence_id in report.endings if not self._scheduler.holds(sequence_id)]
        self._guide.close(ended)
        for sequence_id in ended:
            self._arrivals.pop(sequence_id, None)
            if self.images and not any(sequence_id in waiting for waiting in self._compiling.values()):
                self.images.release(sequence_id)

    def _compile(self, request: Request) -> None:
        if request.sampling.grammar is None:
            return self._admit(request, None)
        waiting = self._compiling.setdefault(self._compiler.compile(request.sampling.grammar), {})
        waiting |= {choice.sequence_id: (request, choice) for choice in request.choices}

    def _refuse(self, request: Request, cause: str) -> None:
        self._scheduler.add(request)
        for choice in request.choices:
            self._scheduler.abort(choice.sequence_id, Finish("abort", error=cause))

    def _admit(self, request: Request, matcher: "LLMatcher | None") -> None:
        self._guide.open(request, matcher)
        self._scheduler.add(request)
