"""What `Engine` and `AsyncEngine` have in common."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from continuo.configs.settings import EngineSettings, load_settings
from continuo.engine.client.client import EngineClient
from continuo.engine.client.request_handle import RequestHandle
from continuo.entrypoints.arguments import params_list
from continuo.managers.messages import WeightVersion
from continuo.managers.outputs import Delta
from continuo.managers.sampling_params import Params

if TYPE_CHECKING:
    from continuo.engine.checkpoint.sources import Sources


class BaseEngine:
    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, process_group: Any = None, **settings: Any
    ) -> None:
        """Loads a model by Hub name or from a folder. Any server flag is a keyword, as is `config="FILE.yaml"`.

        `process_group` is for `orchestrator="spmd"`, where the default is all of torch.distributed's ranks.
        """
        self._adopt(EngineClient(load_settings({"model": model, **settings}), process_group))
        self.client.load()

    def _adopt(self, client: EngineClient) -> None:
        self.client = client
        weakref.finalize(self, self.client.close)  # when the engine is dropped, or the script ends

    @classmethod
    def _in_background(cls, settings: EngineSettings, sources: "Sources | None" = None) -> Self:
        """An engine that is still loading, for a server that must answer meanwhile. Its status tells how that ends."""
        engine = cls.__new__(cls)
        engine._adopt(EngineClient(settings, serves=True, sources=sources))

        def load() -> None:
            with contextlib.suppress(Exception):
                engine.client.load()

        threading.Thread(target=load, name="continuo-load", daemon=True).start()
        return engine

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its output can have together."""
        return self.client.max_model_len

    @property
    def weight_version(self) -> WeightVersion:
        """0 at the start, and then the count of updates, or the name that the last one was given."""
        return self.client.weight_version

    @property
    def is_sleeping(self) -> bool:
        return self.client.is_asleep

    def metrics(self) -> dict[str, float]:
        """The server's metrics, without their prefix. A histogram gives its `_sum` and its `_count`."""
        return self.client.metrics.values()


class BaseStream:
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
            each = params_list(params, len(prompts))
            if session_id is None:
                self._call = RequestHandle(client, prompts, each)
            else:
                self._call = client.sessions.begin_turn(session_id, prompts[0], each[0])
        self._unread: deque[Delta] = deque()
        # Leaving a loop over the stream, and so dropping it, stops the work.
        weakref.finalize(self, self._call.abort).atexit = False

    @property
    def request_id(self) -> str:
        return self._call.request_id

    def abort(self) -> None:
        """Stops the work. The stream then ends, with the finish reason `abort`."""
        self._call.abort()
