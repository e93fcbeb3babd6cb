"""The engine as the caller's process sees it. The sync and async entrypoints add only the waiting."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal

from continuo.configs.derived import adapter_paths, media_domains
from continuo.configs.errors import EngineError
from continuo.configs.logs import configure_logging
from continuo.configs.settings import EngineSettings
from continuo.engine.client.admin import Admin
from continuo.engine.client.outputs import OutputDemux
from continuo.engine.client.request_handle import RequestHandle
from continuo.engine.client.sessions import Sessions
from continuo.engine.orchestrator.base import CallRejected, Orchestrator
from continuo.managers.messages import WeightVersion
from continuo.managers.metrics import Metrics

if TYPE_CHECKING:
    from continuo.engine.checkpoint.sources import Sources

logger = logging.getLogger(__name__)


class EngineClient:
    def __init__(
        self,
        settings: EngineSettings,
        process_group: Any = None,
        serves: bool = False,
        sources: "Sources | None" = None,
    ) -> None:
        """It takes over `sources`, which may have pinned the model's files already."""
        configure_logging(settings.log_level)
        self.is_in_lockstep = settings.orchestrator == "spmd" and not serves
        self.settings, self.adapters = settings, list(adapter_paths(settings))
        self.outputs = OutputDemux()
        self.calls: weakref.WeakValueDictionary[str, RequestHandle] = weakref.WeakValueDictionary()
        self._pid = os.getpid()
        self.orchestrator = _new_orchestrator(settings, self.outputs, process_group, leads=serves)
        self.sessions, self.admin = Sessions(self), Admin(self)
        self._is_loaded = False
        self._sources = sources
        self._close_checker: Callable[[], None] = lambda: None

    @property
    def status(self) -> Literal["starting", "ok", "recovering", "sleeping", "failed"]:
        if self.outputs.failure or not self._is_loaded:
            return "failed" if self.outputs.failure else "starting"
        return "recovering" if self.orchestrator.is_recovering else "sleeping" if self.is_asleep else "ok"

    @property
    def is_asleep(self) -> bool:
        return self.orchestrator.steward.is_falling_asleep or not self.orchestrator.steward.state.is_awake

    @property
    def weight_version(self) -> WeightVersion:
        return self.orchestrator.steward.ledger.weight_version if self._is_loaded else 0

    @property
    def failure(self) -> str | None:
        """Why the engine has failed or closed, if it has."""
        return self.outputs.failure

    @property
    def metrics(self) -> Metrics:
        return self.outputs.meter

    @property
    def restarts(self) -> int:
        return self.orchestrator.restarts

    def processes(self) -> list[dict[str, Any]]:
        """Returns each child's `role` and `pid`, and on a cluster its `host`."""
        return self.orchestrator.processes()

    def workers(self) -> list[dict[str, Any]]:
        """Returns the figures of each worker that has processes of its own."""
        return self.orchestrator.workers()

    def content_digests(self) -> dict[str, str]:
        """Hex digests of the files that were loaded at the start, by part."""
        assert self._sources
        return self._sources.digests()

    def load(self) -> None:
        try:
            self._load()
        except BaseException as error:
            self.outputs.fail(str(error) or repr(error))
            self.close(str(error))
            raise
        self._is_loaded = True

    def _load(self) -> None:
        # Imported only now that the children have been started, so that their imports run meanwhile.
        from continuo.engine.checkpoint.adapter_tokenizer import adapter_tokenizers
        from continuo.engine.checkpoint.fetch import fetch
        from continuo.engine.checkpoint.sources import Sources
        from continuo.engine.orchestrator.grammar_check import GrammarChecker, check_in_this_process
        from continuo.engine.pinning.models import adapters_in_view
        from continuo.engine.pinning.views import read_pinned
        from continuo.managers.tokenizer import TokenizerManager
        from continuo.managers.vocabulary import Vocabulary, build_tokenizer

        self._sources = self._sources or Sources(self.settings)
        model, files = fetch(self.settings, self._sources, self.orchestrator.folder)
        adapter_specs = read_pinned(
            lambda view: adapter_tokenizers(self.settings, model, adapters_in_view(files, view)),
            parent=self.orchestrator.folder,
        )
        self.admin.remember_model(files)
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
        check = check_in_this_process(model) if self.is_in_lockstep else checker.check
        options = (*parsers, self.adapters, read_image, self.settings.enable_return_routed_experts)
        self.tokenizer = TokenizerManager(
            model,
            tokenizer,
            self.max_model_len,
            check,
            *options,
            allow_control_tokens=self.settings.allow_control_tokens,
            adapter_tokenizers=adapter_specs,
        )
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
        router = self.outputs
        resumable = len(self.orchestrator.steward.ledger.entries) if self._is_loaded else 0
        front = {"routed": len(router.routes), "resumable": resumable}
        scheduler = {"running": router.stats.running, "waiting": router.stats.waiting}
        return front | scheduler | {"detokenizing": router.open_in_detokenizer}

    def check_alive(self) -> None:
        if self.outputs.failure:
            raise EngineError(self.outputs.failure)
        if os.getpid() != self._pid:
            raise EngineError("an engine cannot be used after a fork; build another in this process")

    @contextlib.contextmanager
    def report_rejection(self) -> Iterator[None]:
        """Around whatever may stop a call from becoming a command."""
        try:
            yield
        except Exception as error:
            self.orchestrator.send(CallRejected(str(error)))
            raise

    def abort(self, request_id: str | None) -> None:
        for key in self.calls.copy() if request_id is None else [request_id]:
            if call := self.calls.get(key):
                call.abort()

    def close(self, failure: str | None = None) -> None:
        if os.getpid() == self._pid:  # a fork's exit must not stop its parent's children
            self.outputs.fail("the engine is closed")
            self.orchestrator.close(failure)
            self.admin.close()
            self._close_checker()
            if self._sources:
                self._sources.close()


def _new_orchestrator(settings: EngineSettings, router: OutputDemux, process_group: Any, leads: bool) -> Orchestrator:
    if settings.orchestrator == "spmd":
        from continuo.engine.orchestrator.spmd import Membership, SpmdOrchestrator

        return SpmdOrchestrator(router, Membership(settings, process_group), leads)
    if process_group is not None:
        raise ValueError('process_group needs orchestrator="spmd"')
    if settings.orchestrator == "inline":
        from continuo.engine.orchestrator.inline import InlineOrchestrator

        return InlineOrchestrator(router)
    from continuo.engine.orchestrator.processes import ProcessOrchestrator

    return ProcessOrchestrator(settings, router)
