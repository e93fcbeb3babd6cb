"""Where a model's weights come from."""

from typing import Protocol

from torch import Tensor


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor by its Hugging Face name. A missing one, or another shape, is a ValueError."""
