"""What `Engine` and `AsyncEngine` have in common."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from continuo.configs.peers.flags import log_ignored
from continuo.configs.settings import AllSettings, load_all_settings
from continuo.engine.client.client import EngineClient
from continuo.entrypoints.arguments import params_list
from continuo.managers.messages import WeightVersion
from continuo.managers.outputs import Delta
from continuo.managers.sampling_params import Params

if TYPE_CHECKING:
    from continuo.engine.checkpoint.sources import Sources

LOAD_THREAD_NAME = "continuo-load"


class BaseEngine:
    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, process_group: Any = None, **settings: Any
    ) -> None:
        """Loads a model by Hub name or from a folder. Any server flag is a keyword, as is `config="FILE.yaml"`.

        `process_group` is for `orchestrator="spmd"`, where the default is all of torch.distributed's ranks.
        """
        loaded = load_all_settings({"model": model, **settings})
        self._attach(EngineClient(loaded.engine, process_group), loaded)
        self.client.load()

    def _attach(self, client: EngineClient, settings: AllSettings) -> None:
        log_ignored(settings.ignored)
        self.client = client
        self.server_settings = settings.server  # for the protocols around this engine; its client never sees them
        weakref.finalize(self, self.client.close)  # when the engine is dropped, or the script ends

    @classmethod
    def load_in_background(cls, settings: AllSettings, sources: "Sources | None" = None) -> Self:
        """Returns an engine that is still loading, for a server that must answer meanwhile."""
        engine = cls.__new__(cls)
        engine._attach(EngineClient(settings.engine, serves=True, sources=sources), settings)

        def load() -> None:
            with contextlib.suppress(Exception):  # the client keeps it as its `failure`
                engine.client.load()

        threading.Thread(target=load, name=LOAD_THREAD_NAME, daemon=True).start()
        return engine

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self.client.max_model_len

    @property
    def weight_version(self) -> WeightVersion:
        """The count of weight updates so far, or the name that the last one was given."""
        return self.client.weight_version

    @property
    def is_sleeping(self) -> bool:
        return self.client.is_asleep

    def metrics(self) -> dict[str, float]:
        """Returns the metrics of /metrics, without their prefix. A histogram gives its `_sum` and its `_count`."""
        return self.client.metrics.values()


class BaseStream:
    """What the sync and async streams have in common: one request, and the deltas not yet read."""

    def __init__(
        self,
        engine: BaseEngine,
        prompts: Sequence[Any],
        params: Params | Sequence[Params],
        session_id: str | None = None,
    ) -> None:
        self._engine = engine  # an engine lives as long as its streams
        client = engine.client
        with client.report_rejection():
            self._handle = client.new_request(prompts, params_list(params, len(prompts)), session_id)
        self._unread: deque[Delta] = deque()
        # Leaving a loop over the stream, and so dropping it, stops the work.
        weakref.finalize(self, self._handle.abort).atexit = False

    @property
    def request_id(self) -> str:
        return self._handle.request_id

    def abort(self) -> None:
        """Stops the work. The stream then ends, with the finish reason `abort`."""
        self._handle.abort()
