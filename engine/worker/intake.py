"""Takes requests in. One with a grammar waits here, and not in the step loop, while that compiles."""

import concurrent.futures
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from continuo.engine.grammars import GrammarCompiler
from continuo.managers.messages import Choice, Ending, Request, TokenBatch
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Step, TokenMasks
from continuo.managers.structured.guide import Guide

if TYPE_CHECKING:
    from llguidance import LLMatcher

_IDLE_WAIT_S = 0.002  # then the loop looks for new requests again


class Intake:
    def __init__(self, scheduler: Scheduler, guide: Guide, compiler: GrammarCompiler) -> None:
        self._scheduler, self._guide, self._compiler = scheduler, guide, compiler
        self._compiling: dict[concurrent.futures.Future[LLMatcher], dict[int, tuple[Request, Choice]]] = {}
        self._arrivals: dict[int, float] = {}  # of the sequences that have not run yet

    @property
    def has_work(self) -> bool:
        return bool(self._compiling)

    def add(self, request: Request) -> None:
        self._arrivals |= dict.fromkeys((choice.sequence_id for choice in request.choices), time.monotonic())
        if request.sampling.grammar is None:
            return self._admit(request, None)
        waiting = self._compiling.setdefault(self._compiler.compile(request.sampling.grammar), {})
        waiting |= {choice.sequence_id: (request, choice) for choice in request.choices}

    def abort(self, sequence_id: int) -> None:
        for waiting in self._compiling.values():
            if held := waiting.pop(sequence_id, None):
                self._scheduler.add(replace(held[0], choices=[held[1]]))  # so that its ending is reported as usual
        self._scheduler.abort(sequence_id)

    def admit_compiled(self) -> None:
        if self._compiling and not self._scheduler.has_work:
            concurrent.futures.wait(self._compiling, _IDLE_WAIT_S, concurrent.futures.FIRST_COMPLETED)
        for compiled in [compiled for compiled, waiting in self._compiling.items() if compiled.done() or not waiting]:
            for request, choice in self._compiling.pop(compiled).values():
                error = compiled.exception()
                self._admit(replace(request, choices=[choice]), None if error else compiled.result())
                if error:
                    self._scheduler.abort(choice.sequence_id, Ending("abort", error=f"the grammar is invalid: {error}"))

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

    def _admit(self, request: Request, matcher: "LLMatcher | None") -> None:
        self._guide.open(request, matcher)
        self._scheduler.add(request)
