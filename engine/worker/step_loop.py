"""The scheduler and the model runner together: messages in, a batch of tokens out for each step."""

from collections.abc import Callable

from continuo.engine.worker.pending import PendingRequests
from continuo.engine.worker.runner.runner import ModelRunner
from continuo.managers.messages import Abort, Submit, TokenBatch
from continuo.managers.scheduler.pooling import commit_vectors
from continuo.managers.scheduler.prompt_logprobs import PromptLogprobs
from continuo.managers.scheduler.scheduler import Scheduler
from continuo.managers.scheduler.step import Step, StepResult
from continuo.managers.speculation.speculator import Speculator


class StepLoop:
    def __init__(
        self,
        scheduler: Scheduler,
        intake: PendingRequests,
        scorer: PromptLogprobs,
        runner: ModelRunner,
        overlap: bool,
        speculator: Speculator | None = None,
    ) -> None:
        self._scheduler = scheduler
        self.intake = intake
        self._scorer = scorer
        self._runner = runner
        self._overlap = overlap
        self._speculator = speculator
        self._in_flight: tuple[Step, Callable[[], StepResult]] | None = None

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work or self.intake.has_work or self._in_flight is not None

    def handle(self, message: Submit | Abort) -> None:
        if isinstance(message, Submit):
            for request in message.requests:
                self.intake.add(request)
        else:
            for sequence_id in message.sequence_ids:
                self.intake.abort(sequence_id)

    def step(self) -> TokenBatch | None:
        """Launches the next forward pass before it waits for the last step, so the device is never idle."""
        self.intake.admit_ready()
        launched = None
        if step := self._schedule():
            self.intake.note_launch(step)
            step = self._scorer.add_scores(step)
            launched = self._runner.forward(step)
        self.commit()
        if step and launched:
            self._in_flight = step, self._runner.sample(step, *launched, self.intake.masks(step))
        # Where a forward pass blocks, overlap would only delay each token. After drafts, no count is known in advance.
        if not self._overlap or (step and step.drafts is not None):
            self.commit()
        if report := self._scheduler.take_report():
            self.intake.forget_ended(report)
        return report

    def _schedule(self) -> Step | None:
        if self._in_flight and not (self._speculator and self._speculator.is_keen()):
            return self._scheduler.schedule(self._in_flight[0])
        self.commit()
        step = self._scheduler.schedule()
        return self._speculator.add_drafts(step) if step and self._speculator else step

    def commit(self) -> None:
        """Waits for any step in flight."""
        if self._in_flight:
            (step, wait), self._in_flight = self._in_flight, None
            result = wait()
            if result.vectors is not None:
                return commit_vectors(self._scheduler, step, result)
            if self._speculator:
                self._speculator.observe(step, result)
            self._scorer.observe(step, result)
            self._scheduler.commit(step, result)
