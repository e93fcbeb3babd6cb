"""What an orchestrator offers to the rest of the caller's process."""

from typing import NamedTuple, Protocol

from continuo.configs.model import ModelDescription, ModelFiles
from continuo.configs.settings import Settings
from continuo.managers.messages import Abort, Submit, TextBatch
from continuo.managers.vocabulary import Vocabulary


class Pause(NamedTuple):
    """Takes sequences out of the worker until `paused` is false again. They then go on where they stood."""

    sequence_ids: list[int]
    paused: bool


Command = Submit | Abort | Pause


class Listener(Protocol):
    """Called on the orchestrator's own thread."""

    def deliver(self, batch: TextBatch) -> None: ...

    def fail(self, reason: str) -> None:
        """Nothing more will be delivered."""


class Orchestrator(Protocol):
    @property
    def is_recovering(self) -> bool: ...

    @property
    def restarts(self) -> int: ...

    @property
    def num_sequences(self) -> int:
        """In its ledger."""

    def start(self, settings: Settings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary) -> int:
        """Returns the context length once the model is loaded, or raises what stopped it."""

    def send(self, command: Command) -> None:
        """Never blocks. Safe from any thread, and from a finaliser."""

    def pids(self) -> dict[str, int]:
        """The child processes, by role."""

    def close(self) -> None:
        """Safe to repeat, from any thread, and at any stage of start-up."""
