"""Where a model's weights come from."""

import abc

from torch import Tensor

from continuo.kernels.quantize import Weight


class Weights(abc.ABC):
    @abc.abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abc.abstractmethod
    def read(self, name: str, *shape: int) -> Tensor:
        """The tensor by its Hugging Face name. A missing one, or another shape, is a ValueError."""

    def has_matrix(self, module: str) -> bool:
        return f"{module}.weight" in self

    def read_matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        return self.read(f"{module}.weight", outputs, inputs)
