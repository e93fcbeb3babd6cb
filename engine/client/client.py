"""The engine as the caller's process sees it. The sync and async entrypoints add only the waiting."""

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from continuo.configs.derived import adapter_paths, stage_sizes
from continuo.configs.logs import configure_logging
from continuo.configs.settings import EngineSettings
from continuo.engine.client.admin import Admin
from continuo.engine.client.connection import EngineConnection
from continuo.engine.client.outputs import OutputDemux
from continuo.engine.client.request_handle import RequestContext, RequestHandle
from continuo.engine.client.sessions import Sessions
from continuo.engine.orchestrator.base import Orchestrator
from continuo.managers.messages import WeightVersion
from continuo.managers.metrics import Metrics
from continuo.managers.sampling_params import Params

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
        self.orchestrator = _new_orchestrator(settings, self.outputs, process_group, leads=serves)
        self.connection = EngineConnection(self.orchestrator, self.outputs, lambda: self.is_asleep)
        self.check_alive = self.connection.check_alive
        self.report_rejection = self.connection.report_rejection
        self.sessions = Sessions(self.connection, settings, can_expire=not self.is_in_lockstep)
        self.admin = Admin(self)
        self.is_loaded = False
        self._sources = sources
        self._close_checker: Callable[[], None] = lambda: None

    @property
    def status(self) -> Literal["starting", "ok", "recovering", "sleeping", "failed"]:
        if self.outputs.failure or not self.is_loaded:
            return "failed" if self.outputs.failure else "starting"
        return "recovering" if self.orchestrator.is_recovering else "sleeping" if self.is_asleep else "ok"

    @property
    def is_asleep(self) -> bool:
        return self.orchestrator.steward.is_falling_asleep or not self.orchestrator.steward.state.is_awake

    @property
    def weight_version(self) -> WeightVersion:
        return self.orchestrator.steward.ledger.weight_version if self.is_loaded else 0

    @property
    def failure(self) -> str | None:
        """Why the engine has failed or closed, if it has."""
        return self.outputs.failure

    @property
    def metrics(self) -> Metrics:
        return self.outputs.metrics

    @property
    def restarts(self) -> int:
        return self.orchestrator.restarts

    @property
    def sequence_capacity(self) -> int:
        """How many sequences the replicas that decode can run at once."""
        sizes = stage_sizes(self.settings)
        return self.settings.max_num_seqs * (sizes.get("worker", 0) + sizes.get("decode", 0))

    @property
    def kv_blocks_in_use(self) -> int:
        return self.outputs.stats.blocks_in_use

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
        self.is_loaded = True

    def _load(self) -> None:
        # Imported only now that the children have been started, so that their imports run meanwhile.
        from continuo.engine.checkpoint.adapter_tokenizer import adapter_tokenizers
        from continuo.engine.checkpoint.fetch import fetch
        from continuo.engine.checkpoint.sources import Sources
        from continuo.engine.client.input_processor import InputProcessor
        from continuo.engine.orchestrator.grammar_check import GrammarChecker, check_in_this_process
        from continuo.engine.pinning.models import adapters_in_view
        from continuo.engine.pinning.views import read_pinned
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
        check = check_in_this_process(model) if self.is_in_lockstep else checker.check
        self.tokenizer = InputProcessor(self.settings, model, tokenizer, self.max_model_len, adapter_specs, check)
        self._context = RequestContext(
            self.connection, self.tokenizer, self.vocabulary, model.shape.routes_shape, self.settings.ray_address
        )
        begin = self.sessions.begin_turn
        self.sessions.begin_turn = lambda *given: begin(*given[:3], self._context)  # type: ignore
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
        resumable = len(self.orchestrator.steward.ledger.entries) if self.is_loaded else 0
        front = {"routed": len(router.routes), "resumable": resumable}
        scheduler = {"running": router.stats.running, "waiting": router.stats.waiting}
        return front | scheduler | {"detokenizing": router.open_in_detokenizer}

    def new_request(
        self, prompts: Sequence[Any], params: Sequence[Params], session_id: str | None = None
    ) -> RequestHandle:
        """Returns the handle of a call, or of a session's turn. Nothing is submitted until its `start`."""
        handle: RequestHandle
        if session_id is None:
            handle = RequestHandle(self._context, prompts, params)
        else:
            handle = self.sessions.begin_turn(session_id, prompts[0], params[0], self._context)
        self.calls[handle.request_id] = handle
        return handle

    def abort(self, request_id: str | None) -> None:
        for key in self.calls.copy() if request_id is None else [request_id]:
            if call := self.calls.get(key):
                call.abort()

    def close(self, failure: str | None = None, *, reason: str = "the engine is closed") -> None:
        if not self.connection.is_forked:  # a fork's exit must not stop its parent's children
            self.outputs.fail(reason)
            self.orchestrator.close(failure)
            self.admin.close()
            self._close_checker()
            if self._sources:
                self._sources.close()


def follow_server(settings: EngineSettings) -> None:
    """Runs an SPMD rank other than 0 under `continuo serve`, until rank 0 has drained and closed."""
    from continuo.engine.orchestrator import spmd

    spmd.follow_server(settings)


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
