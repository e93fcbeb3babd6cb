"""The engine as the caller's process sees it. The sync and async entrypoints add only the waiting."""

import logging
import os
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

from continuo.configs.errors import EngineError
from continuo.configs.logs import configure_logging
from continuo.configs.settings import Settings, adapter_paths, media_domains
from continuo.engine.orchestrator.base import Orchestrator, Pause
from continuo.engine.routing import Mailbox, Router
from continuo.managers.collector import OutputCollector
from continuo.managers.messages import Abort, Submit
from continuo.managers.outputs import Delta
from continuo.managers.sampling_params import Params

logger = logging.getLogger(__name__)


class EngineClient:
    def __init__(self, settings: Settings) -> None:
        configure_logging(settings.log_level)
        self.settings, self.adapters = settings, list(adapter_paths(settings))
        self.router = Router()
        self.calls: weakref.WeakValueDictionary[str, Call] = weakref.WeakValueDictionary()
        self._pid = os.getpid()
        self.orchestrator = _new_orchestrator(settings, self.router)
        self._is_loaded = False
        self._close_checker: Callable[[], None] = lambda: None

    @property
    def status(self) -> Literal["starting", "ok", "recovering", "failed"]:
        if self.router.failure:
            return "failed"
        return "starting" if not self._is_loaded else "recovering" if self.orchestrator.is_recovering else "ok"

    def load(self) -> None:
        try:
            self._load()
        except BaseException as error:
            self.router.fail(str(error))
            self.close()
            raise
        self._is_loaded = True

    def _load(self) -> None:
        # Imported only now that the children have been started, so that their imports run meanwhile.
        from continuo.engine.checkpoint.fetch import fetch
        from continuo.engine.orchestrator.grammar_check import GrammarChecker
        from continuo.managers.tokenizer import TokenizerManager
        from continuo.managers.vocabulary import Vocabulary, build_tokenizer

        model, files = fetch(self.settings)
        tokenizer = build_tokenizer(model.tokenizer)
        self.vocabulary = Vocabulary(tokenizer)
        self.max_model_len = self.orchestrator.start(self.settings, model, files, self.vocabulary)
        checker = GrammarChecker(model)
        self._close_checker = checker.close
        parsers = (self.settings.tool_call_parser, self.settings.reasoning_parser)
        read_image = None
        if model.shape.vision:
            from continuo.engine.images.sources import ImageReader

            read_image = ImageReader(media_domains(self.settings), self.settings.max_image_pixels)
        options = (*parsers, self.adapters, read_image)
        self.tokenizer = TokenizerManager(model, tokenizer, self.max_model_len, checker.check, *options)
        self.shape, self.sampling_defaults = model.shape, model.sampling_defaults
        if pooling := model.shape.pooling:
            logger.info(
                "the model %s, pooling by %s",
                "scores pairs" if pooling.scores_pairs else "embeds",
                " and ".join(pooling.methods),
            )
        else:
            defaults, eos = model.sampling_defaults or "none", list(model.eos_token_ids)
            logger.info("the model's sampling defaults: %s; its EOS ids: %s", defaults, eos)

    def sequence_counts(self) -> dict[str, int]:
        """The size of each process's tables."""
        router = self.router
        front = {"routed": len(router.routes), "resumable": self.orchestrator.num_sequences}
        scheduler = {"running": router.stats.running, "waiting": router.stats.waiting}
        return front | scheduler | {"detokenizing": router.open_in_detokenizer}

    def check_alive(self) -> None:
        if self.router.failure:
            raise EngineError(self.router.failure)
        if os.getpid() != self._pid:
            raise EngineError("an engine cannot be used after a fork; build another in this process")

    def abort(self, request_id: str | None) -> None:
        for key in self.calls.copy() if request_id is None else [request_id]:
            if call := self.calls.get(key):
                call.abort()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a fork's exit must not stop its parent's children
            self.router.fail("the engine is closed")
            self.orchestrator.close()
            self._close_checker()


class Call:
    """One call's requests, from before they are tokenised until their last piece is read."""

    collector: OutputCollector  # there once `start` has returned

    def __init__(self, client: EngineClient, prompts: Sequence[Any], params: Sequence[Params]) -> None:
        self.request_id = uuid.uuid4().hex
        self.mailbox = Mailbox()
        self._began = time.monotonic()
        self._client, self._prompts, self._params = client, prompts, params
        self._sequence_ids: list[int] = []
        self._aborted = False
        client.calls[self.request_id] = self

    def start(self) -> None:
        """Checks every prompt, then submits them all. It may run on any thread, and race with `abort`."""
        client = self._client
        client.check_alive()
        requests = client.tokenizer.prepare(self._prompts, self._params)
        self.collector = OutputCollector(self.request_id, requests, client.vocabulary)
        for result, prompt in zip(self.collector.results, self._prompts, strict=True):
            result.prompt = prompt if isinstance(prompt, str) else None
        self._sequence_ids += [choice.sequence_id for request in requests for choice in request.choices]
        client.router.meter.open(requests, self._began)
        client.router.routes.update(dict.fromkeys(self._sequence_ids, self.mailbox))
        try:
            client.orchestrator.send(Submit(requests))
        except BaseException:  # such as Ctrl-C, which may have come before the send or after it
            self.abort()
            for sequence_id in self._sequence_ids:
                client.router.routes.pop(sequence_id, None)
                client.router.meter.forget(sequence_id)
            raise
        if self._aborted:
            self.abort()
        client.check_alive()  # a failure just now may have missed these routes

    def abort(self) -> None:
        """Unfinished outputs end with the reason `abort`. A late or repeated abort does nothing."""
        self._aborted = True
        if live := [sequence_id for sequence_id in self._sequence_ids if sequence_id in self._client.router.routes]:
            self._client.orchestrator.send(Abort(live))

    def bound_unread(self, most: int) -> None:
        """While more pieces than this are unread, the call's sequences leave the worker."""
        send, sequence_ids = self._client.orchestrator.send, self._sequence_ids
        self.mailbox.bound(most, lambda paused: send(Pause(sequence_ids, paused)))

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


def _new_orchestrator(settings: Settings, router: Router) -> Orchestrator:
    if settings.orchestrator == "inline":
        from continuo.engine.orchestrator.inline import InlineOrchestrator

        return InlineOrchestrator(router)
    from continuo.engine.orchestrator.processes import ProcessOrchestrator

    return ProcessOrchestrator(router)
