"""What an orchestrator offers to the rest of the caller's process."""

from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from continuo.configs.derived import Stage
from continuo.configs.model import ModelDescription
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import EngineSettings
from continuo.managers.cluster.commands import CallRejected as CallRejected
from continuo.managers.cluster.commands import Pause as Pause
from continuo.managers.messages import Abort, Submit, TextBatch, WeightVersion
from continuo.managers.vocabulary import Vocabulary

if TYPE_CHECKING:
    from continuo.engine.orchestrator.steward import Steward
    from continuo.engine.weights.staging import Staged


class Change(NamedTuple):
    """An update, a sleep, a waking or a flush. `None` leaves that part as it is."""

    done: Future[WeightVersion]
    staged: "Staged | None" = None
    version: WeightVersion | None = None  # by default, the count of updates
    has_weights: bool | None = None
    has_cache: bool | None = None
    flushes: bool = False
    aborts: bool = False  # the requests that it would have to wait for


class AddWorker(NamedTuple):
    done: Future[str]  # with its name, once it has loaded
    stage: Stage


class DrainWorker(NamedTuple):
    done: Future[str]  # once it has gone
    name: str


Command = Submit | Abort | Pause | Change | CallRejected | AddWorker | DrainWorker


class Listener(Protocol):
    """Called on the orchestrator's own thread."""

    def deliver(self, batch: TextBatch) -> None: ...

    def fail(self, reason: str) -> None:
        """Nothing more will be delivered."""


class Orchestrator(Protocol):
    @property
    def folder(self) -> Path | None:
        """A private one that is removed even if this process is killed, where there are children to do that."""

    @property
    def is_recovering(self) -> bool: ...

    @property
    def restarts(self) -> int: ...

    @property
    def steward(self) -> "Steward":
        """There once the model is loaded. Other threads only read it."""

    def start(
        self, settings: EngineSettings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary
    ) -> int:
        """Returns the context length once the model is loaded, or raises what stopped it."""

    def send(self, command: Command) -> None:
        """Never blocks. Safe from any thread, and from a finaliser."""

    def new_request_id(self) -> str: ...

    def remove_if_killed(self, folder: Path) -> None:
        """Has any child that outlives this process remove the folder."""

    def processes(self) -> list[dict[str, Any]]:
        """Each child's `role` and `pid`, and on a cluster its `host`."""

    def workers(self) -> list[dict[str, Any]]:
        """The figures of each worker that has processes of its own."""

    def close(self, failure: str | None = None) -> None:
        """Safe to repeat, from any thread, and at any stage of start-up. Other ranks are told of a `failure`."""
