"""One call to the engine."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from continuo.configs.errors import AsleepError, EngineError, InvalidRequestError
from continuo.engine.client.connection import EngineConnection
from continuo.engine.client.outputs import OutputQueue
from continuo.engine.orchestrator.base import Pause
from continuo.engine.ray_cluster import joined_ray
from continuo.managers.collector import OutputCollector
from continuo.managers.messages import Abort, Request, Submit
from continuo.managers.outputs import Delta
from continuo.managers.sampling_params import Params
from continuo.managers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from continuo.engine.client.input_processor import InputProcessor


class RequestContext(NamedTuple):
    """What a request needs of an engine whose model has loaded."""

    connection: EngineConnection
    inputs: "InputProcessor"
    vocabulary: Vocabulary
    routes_shape: tuple[int, int]  # layers and experts, for each token
    ray_address: str | None


class RequestHandle:
    """One call's requests, from before they are tokenised until their last piece is read."""

    collector: OutputCollector  # there once `start` has returned
    requests: Sequence[Request] = ()

    def __init__(self, context: Any, prompts: Sequence[Any], params: Sequence[Params]) -> None:
        old = context
        if not isinstance(context, RequestContext):
            connection = EngineConnection(old.orchestrator, old.outputs, lambda: old.is_asleep)
            connection._pid = getattr(old, "_pid", connection._pid)
            context = RequestContext(
                connection, old.tokenizer, old.vocabulary, old.shape.routes_shape, old.settings.ray_address
            )
        self._context: RequestContext = context
        client = self._context.connection
        self._client: EngineConnection = client
        self.request_id: str = client.new_request_id()
        self.mailbox = OutputQueue()
        self._began = time.monotonic()
        self._prompts, self._params = prompts, params
        self._sequence_ids: list[int] = []
        self.is_aborted = False
        self._aborted_prompts: list[int] = []
        if old is not context:
            old.calls[self.request_id] = self

    def start(self) -> None:
        """Checks every prompt, then submits them all. It may run on any thread, and race with `abort`."""
        client = self._client
        client.check_alive()
        with client.report_rejection():
            self.requests = requests = self._prepare()
        self.collector = self._new_collector()
        for result, prompt in zip(self.collector.results, self._prompts, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        self._sequence_ids += [choice.sequence_id for request in requests for choice in request.choices]
        client.outputs.metrics.open(requests, self._began)
        client.outputs.routes.update(dict.fromkeys(self._sequence_ids, self.mailbox))
        try:
            client.send(Submit(requests))
        except BaseException:  # such as Ctrl-C, which may have come before the send or after it
            self.abort()
            for sequence_id in self._sequence_ids:
                client.outputs.routes.pop(sequence_id, None)
                client.outputs.metrics.forget(sequence_id)
            raise
        if self.is_aborted:
            self.abort()
        for index in self._aborted_prompts.copy():
            self.abort_prompt(index)
        client.check_alive()  # a failure just now may have missed these routes

    def abort(self) -> None:
        """Unfinished outputs end with the reason `abort`. A late or repeated abort does nothing."""
        self.is_aborted = True
        self._abort(self._sequence_ids)

    def abort_prompt(self, index: int) -> None:
        self._aborted_prompts.append(index)
        self._abort([choice.sequence_id for request in self.requests[index : index + 1] for choice in request.choices])

    def _abort(self, sequence_ids: list[int]) -> None:
        if live := [sequence_id for sequence_id in sequence_ids if sequence_id in self._client.outputs.routes]:
            self._client.send(Abort(live))

    def bound_unread(self, most: int) -> None:
        """While more pieces than this are unread, the call's sequences leave the worker."""
        send, sequence_ids = self._client.send, self._sequence_ids
        self.mailbox.bound(most, lambda paused: send(Pause(sequence_ids, paused)))

    def wake_every(self, num_pieces: int) -> None:
        """Wakes the reader only once so many pieces are unread, or a sequence has finished."""
        self.mailbox.worth_waking_for = num_pieces

    @property
    def finished(self) -> bool:
        return not self.collector.num_unfinished

    def poll(self) -> list[Delta]:
        """What has arrived. If nothing has, `mailbox.wake` will be called when something does."""
        pieces = self.mailbox.take()
        if not pieces and not self.finished:
            self._client.check_alive()
        elif not pieces:
            self.collector.raise_any_failure()  # only now, so that the other outputs are whole
        return self.collector.add(pieces)

    def has_exports(self, deltas: list[Delta]) -> bool:
        return bool(self._exported) and any(own.finish_reason and own.index in self._exported for own in deltas)

    def export(self, deltas: list[Delta], collector: OutputCollector | None = None) -> None:
        """Puts routed experts into Ray's object store, where that was asked for. It blocks."""
        for delta in deltas:
            if delta.finish_reason and delta.index in self._exported:
                try:
                    delta.routed_experts = self._ray.put(delta.routed_experts)
                except Exception as error:  # Ray's share no base class with its transport's
                    raise EngineError(f"the routed experts could not be given to Ray: {error}") from error
                (collector or self.collector).outputs[delta.index].routed_experts = delta.routed_experts

    def _prepare(self) -> list[Request]:
        if self._client.is_asleep():
            raise AsleepError
        requests = self._context.inputs.prepare(self._prompts, self._params)
        forms = [request.sampling.routed_experts for request in requests for _ in request.choices]
        self._exported = {index for index, form in enumerate(forms) if form == "ray"}
        try:
            self._ray: Any = joined_ray(self._context.ray_address) if self._exported else None
        except ValueError as error:
            raise InvalidRequestError(str(error), "return_routed_experts") from None
        return requests

    def _new_collector(self) -> OutputCollector:
        return OutputCollector(self.request_id, self.requests, self._context.vocabulary, self._context.routes_shape)
