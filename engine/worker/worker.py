"""The scheduler and the model runner together: messages in, a batch of tokens out for each step."""

from continuo.engine.worker.runner import ModelRunner
from continuo.managers.messages import Abort, Submit, TokenBatch
from continuo.managers.scheduler.scheduler import Scheduler


class Worker:
    def __init__(self, scheduler: Scheduler, runner: ModelRunner, max_model_len: int) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self.max_model_len = max_model_len

    @property
    def has_work(self) -> bool:
        return self._scheduler.has_work

    def handle(self, message: Submit | Abort) -> None:
        if isinstance(message, Submit):
            for request in message.requests:
                self._scheduler.add(request)
        else:
            for sequence_id in message.sequence_ids:
                self._scheduler.abort(sequence_id)

    def step(self) -> TokenBatch | None:
        if step := self._scheduler.schedule():
            self._scheduler.commit(step, self._runner.run(step))
        return self._scheduler.take_report()
