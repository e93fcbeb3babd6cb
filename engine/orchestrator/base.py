"""What an orchestrator offers to the rest of the caller's process."""

from typing import Protocol

from continuo.configs.model import ModelFiles, TokenizerSpec
from continuo.configs.settings import Settings
from continuo.managers.messages import Abort, Submit, TextBatch
from continuo.managers.vocabulary import Vocabulary


class Listener(Protocol):
    """Called on the orchestrator's own thread."""

    def deliver(self, batch: TextBatch) -> None: ...

    def fail(self, reason: str) -> None:
        """Nothing more will be delivered."""


class Orchestrator(Protocol):
    def start(
        self, settings: Settings, files: ModelFiles, tokenizer: TokenizerSpec | None, vocabulary: Vocabulary
    ) -> int:
        """Returns the context length once the model is loaded, or raises what stopped it."""

    def send(self, message: Submit | Abort) -> None:
        """Never blocks. Safe from any thread, and from a finaliser."""

    def close(self) -> None:
        """Safe to repeat, and at any stage of start-up."""
