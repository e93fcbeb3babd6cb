"""The weights of a checkpoint that was published quantised. published/ has the formats."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.configs.model import StoredQuantization, WeightScheme
from continuo.engine.models.parallel import select_rows
from continuo.engine.weights.published.matrices import MatrixReader
from continuo.engine.weights.published.names import NOT_NEEDED, levels_name, module_of, scale_name, scaled_names
from continuo.engine.weights.published.scales import Shape, check_finite, check_shape
from continuo.engine.weights.published.stacks import LazyExperts, Stack, stack_of
from continuo.engine.weights.source import SafetensorsWeights
from continuo.kernels.layouts import Quantized
from continuo.kernels.quantize import Stored, as_floats


class QuantizedWeights(SafetensorsWeights):
    """A matrix keeps its levels and scales if a layout can hold them. Any other comes as floats."""

    def __init__(
        self, folder: Path, dtype: torch.dtype | None, stored: StoredQuantization, read_error: str | None
    ) -> None:
        super().__init__(folder, dtype, read_error)
        self._matrices = MatrixReader(self, stored)
        self._widened: set[str] = set()  # the matrices of small floats that have been read, and fit no layout
        self.unread = {name for name in self.unread if not NOT_NEEDED.fullmatch(name)}

    def has_matrix(self, module: str) -> bool:
        return any(module + ending in self for ending in (".weight", ".qweight", ".weight_packed", "_blocks"))

    def is_compressed(self, module: str) -> bool:
        """Integers that fit no layout are rounded to 8 bits, which hold them closely. Small floats are not."""
        names = (f"{module}.weight", module)  # the second is a stack's
        return self._widened.isdisjoint(names) and any(levels_name(self, name) for name in names)

    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        """Reads any tensor as floats."""
        if len(shape) == 2 and name.endswith(".weight") and self._is_scaled(name):
            return select_rows(as_floats(self._matrix(name, (shape[0], shape[1]))), rows)
        if len(shape) == 3 and levels_name(self, name):
            return self._checked(name, self._float_stack(name), shape, rows)
        return super().read(name, *shape, rows=rows)

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Stored:
        name = f"{module}.weight"
        if not self._is_scaled(name):
            return super().read(name, outputs, inputs, rows=rows)
        whole = self._matrix(name, (outputs, inputs))
        return whole if rows is None else whole[rows]

    def read_quantized_stack(self, name: str, count: int, outputs: int, inputs: int) -> Sequence[Stored] | None:
        if not levels_name(self, name):
            return None
        with _explaining_misfits(name):
            stored = self._matrices.scaled_levels(name)
            fits_only_transposed = self.transposes_stacks and stored.levels.shape[1:] != (outputs, inputs)
            stack = stack_of(stored, self._is_gpt_oss(name) or fits_only_transposed)
        check_shape(stored.name, (stack.count, *stack.expert_shape), (count, outputs, inputs))
        return LazyExperts(count, lambda index: self._expert(name, stack, index))

    def stored_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors that have not been read yet, as floats, for transformers to load."""
        tensors = {}
        for name in scaled_names(self, sorted(self.unread)):
            with _explaining_misfits(name):
                if self.peek(levels_name(self, name) or name).ndim > 2:
                    tensors[name] = self._float_stack(name)
                else:
                    matrix = self._matrix(name, self._matrices.stored_shape(name))
                    tensors[name] = as_floats(matrix).to(self._dtype or torch.bfloat16)
        for name in sorted(self.unread):
            tensors[name] = self.raw(name)
            if name.endswith(("weight", "proj")) and levels_name(self, name):
                raise BadInputError(f"the weight {name} is stored as {tensors[name].dtype}, but has no scale beside it")
        return tensors

    def quantized_modules(self) -> Iterator[tuple[str, int, WeightScheme]]:
        """Yields each module or stack that is held as levels, its number of weights and its scheme. It reads none."""
        for name in scaled_names(self, self._files):
            if found := levels_name(self, name):
                levels = self.peek(found)
                if scheme := self._matrices.scheme_of(name, levels):
                    yield module_of(name), 8 * levels.nbytes // scheme.bits, scheme

    def _is_scaled(self, name: str) -> bool:
        """Tells whether a matrix has scales, or ought to."""
        return bool(levels_name(self, name) or scale_name(self, name))

    def _is_gpt_oss(self, stack_name: str) -> bool:
        """Only its experts have biases. They are stored transposed, which the shape of a square one does not show."""
        return f"{stack_name}_bias" in self

    def _matrix(self, name: str, shape: Shape) -> Stored:
        with _explaining_misfits(name):
            if not levels_name(self, name):
                return self._matrices.uncompressed(name, super().read(name, *shape))
            return self._narrowed(name, self._matrices.matrix(name, shape))

    def _expert(self, name: str, stack: Stack, index: int) -> Stored:
        with _explaining_misfits(name):
            return self._narrowed(name, self._matrices.decode(name, stack.expert(index), stack.expert_shape))

    def _narrowed(self, name: str, matrix: Stored) -> Stored:
        """Puts a matrix that fits no layout in float16, or in the type that --dtype asks for."""
        if isinstance(matrix, Quantized):
            return matrix
        if not self._matrices.has_integers(name):
            self._widened.add(name)
        floats = matrix.to(self._dtype or torch.float16)
        check_finite(f"the weight {name}, once dequantised to {floats.dtype},", floats)
        return floats

    def _float_stack(self, name: str) -> Tensor:
        """Returns a stack as the checkpoint had it before it was quantised."""
        with _explaining_misfits(name):
            stack = stack_of(self._matrices.scaled_levels(name), self._is_gpt_oss(name) or None)
        floats = torch.empty(stack.count, *stack.expert_shape, dtype=self._dtype or torch.bfloat16)
        for index, matrix in enumerate(floats):
            matrix.copy_(as_floats(self._expert(name, stack, index)))
        return floats.mT if stack.is_transposed or self._is_gpt_oss(name) else floats


@contextlib.contextmanager
def _explaining_misfits(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise BadInputError(f"the quantised tensors of {name} do not fit one another: {error}") from None
