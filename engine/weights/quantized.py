"""Reads the matrices of AWQ, GPTQ, FP8 and compressed-tensors checkpoints.

All of them mean scale * (level - zero), with a scale for each group of inputs. A 4-bit matrix keeps its levels if its
groups line up with those of our kernels. Any other matrix is dequantised to floats.
"""

import re
from pathlib import Path

import torch
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.configs.model import StoredQuantization, WeightScheme
from continuo.engine.models.parallel import select_rows
from continuo.engine.weights.names import plain_name
from continuo.engine.weights.source import FLOATS, SafetensorsWeights
from continuo.kernels.layouts import LAYOUTS, Quantized
from continuo.kernels.quantize import Stored, as_floats

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs
# Activations are not rounded to the checkpoint's scales, and the config gives the shapes.
_NOT_NEEDED = re.compile(r".*\.((input|output|activation|act)_(scale|zero_point)|input_scale_ub|weight_shape)")
_EMBEDDING = re.compile(r"embed_tokens|wte|wpe|embeddings\.\w+")


class QuantizedWeights(SafetensorsWeights):
    """The safetensors files of a checkpoint that was published quantised."""

    def __init__(
        self, folder: Path, dtype: torch.dtype | None, stored: StoredQuantization, read_error: str | None
    ) -> None:
        super().__init__(folder, dtype, read_error)
        self._stored = stored
        self.unread = {name for name in self.unread if not _NOT_NEEDED.fullmatch(name)}

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{name}" in self for name in ("weight", "qweight", "weight_packed"))

    def is_compressed(self, module: str) -> bool:
        if f"{module}.weight" in self:
            return self.stored_dtype(f"{module}.weight") not in FLOATS
        return self.has_matrix(module)

    def read(self, name: str, *shape: int, rows: Tensor | None = None) -> Tensor:
        """Reads a tensor as floats. Embeddings and small heads are read this way, and may be quantised too."""
        module = name.removesuffix(".weight")
        if len(shape) == 2 and (self._scale_name(module) or f"{module}.qweight" in self):
            return select_rows(as_floats(self._whole_matrix(module, *shape)), rows)
        return super().read(name, *shape, rows=rows)

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Stored:
        whole = self._whole_matrix(module, outputs, inputs)
        return whole if rows is None else whole[rows]

    def stored_tensors(self) -> dict[str, Tensor]:
        """Returns the tensors of the same checkpoint in floats, for transformers to load."""
        tensors = {}
        for name in sorted(self.unread):
            module, _, leaf = name.rpartition(".")
            if leaf in ("qweight", "weight_packed") or (leaf == "weight" and self._scale_name(module)):
                matrix = self._whole_matrix(module, *self._stored_shape(module))
                tensors[f"{module}.weight"] = as_floats(matrix).to(self._dtype or torch.bfloat16)
        return tensors | {name: self.raw(name) for name in sorted(self.unread)}

    def _stored_shape(self, module: str) -> list[int]:
        """Returns a matrix's outputs and inputs, as its own tensors give them."""
        if f"{module}.weight_packed" in self:
            return self.raw(f"{module}.weight_shape").tolist()
        if f"{module}.qweight" not in self:
            return list(self.raw(f"{module}.weight").shape)
        rows, columns = self.raw(f"{module}.qweight").shape
        per_word = 32 // self._scheme_of(module).bits
        return [columns * per_word, rows] if self._stored.method == "awq" else [columns, rows * per_word]

    def _whole_matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        shape = (outputs, inputs)
        try:
            if f"{module}.qweight" in self:
                return self._awq_or_gptq(module, shape)
            if f"{module}.weight_packed" in self:
                return self._packed(module, shape)
            if self._scale_name(module) and self.is_compressed(module):
                return self._scaled(module, shape)
            if self._scale_name(module):
                return self._uncompressed(module, shape)
        except (RuntimeError, IndexError) as error:
            raise BadInputError(f"the quantised weights of {module} do not fit one another: {error}") from None
        return super().read(f"{module}.weight", *shape)

    def _awq_or_gptq(self, module: str, shape: tuple[int, int]) -> Stored:
        bits = self._scheme_of(module).bits
        method = self._stored.method
        if method not in ("awq", "gptq", "gptq_v2"):
            raise BadInputError(f"{module} has a qweight, which a checkpoint of quant_method {method} does not have")
        words = self.raw(f"{module}.qweight")
        zeros = _unpack(self.raw(f"{module}.qzeros"), bits)
        if method == "awq":
            levels = _in_awq_order(_unpack(words, bits)).T
            zeros = _in_awq_order(zeros)
        else:
            levels = _unpack(words.T, bits)
        if method == "gptq":  # the first version of the format stores each zero point less one
            zeros = (zeros + 1) & (2**bits - 1)
        # Older GPTQ tools wrote a bias of zeros for a layer that has none.
        bias = f"{module}.bias"
        if bias in self.unread and self.raw(bias).any():
            self.unread.add(bias)  # a real one: unless the model reads it, the checkpoint is refused
        _check_shape(module, levels, shape)
        scales = self.raw(f"{module}.scales").T
        return _grouped(levels, scales, zeros.T, self._groups(module, "g_idx", scales, shape[1]), bits)

    def _packed(self, module: str, shape: tuple[int, int]) -> Stored:
        """Reads the pack-quantized format of compressed-tensors."""
        scheme = self._scheme_of(module)
        outputs, inputs = shape
        levels = _unpack(self.raw(f"{module}.weight_packed"), scheme.bits)
        if levels.shape[1] - inputs < 32 // scheme.bits:
            levels = levels[:, :inputs]  # without the last word's padding
        _check_shape(module, levels, shape)
        scales, groups = self._scales(module, shape)
        zeros = torch.full(scales.shape, 2 ** (scheme.bits - 1))
        name = f"{module}.weight_zero_point"
        if name in self:
            if self.stored_dtype(name) == torch.int32:
                zeros = _unpack(self.raw(name).T, scheme.bits).T[:outputs]
            else:
                zeros = zeros + self._zeros(module, shape)
        return _grouped(levels, scales, zeros, groups, scheme.bits)

    def _scaled(self, module: str, shape: tuple[int, int]) -> Tensor:
        """Reads FP8 or int8 levels, and multiplies them by their scales."""
        levels = self.raw(f"{module}.weight")
        _check_shape(module, levels, shape)
        if levels.dtype != torch.int8 and not (levels.is_floating_point() and levels.itemsize == 1):
            raise BadInputError(f"the weight {module}.weight is stored as {levels.dtype}, which is not supported")
        scales, groups = self._scales(module, shape)
        values = levels.float()
        if f"{module}.weight_zero_point" in self:
            values -= self._zeros(module, shape)[:, groups]
        return (values * scales[:, groups]).half()

    def _uncompressed(self, module: str, shape: tuple[int, int]) -> Tensor:
        """Reads floats that were saved beside their scales, and rounds them as compressed-tensors does in each pass."""
        weight = super().read(f"{module}.weight", *shape)
        if self._stored.status == "compressed":
            raise BadInputError(
                f"the quantization_config says that the weights are compressed, but {module}.weight is stored as "
                f"{self.stored_dtype(f'{module}.weight')} beside a scale, so it is not known whether to apply that"
            )
        scales, groups = self._scales(module, shape)
        zeros = self._zeros(module, shape) if f"{module}.weight_zero_point" in self else torch.zeros_like(scales)
        scheme = self._stored.scheme_for(module, _class_of(module))
        if self._stored.status == "decompressed" or scheme is None:
            return weight
        if not (scales.isfinite().all() and scales.all()):
            raise BadInputError(f"{module}.weight_scale holds zero, NaN or infinity, so it was never calibrated")
        scales = scales[:, groups].to(weight.dtype)
        zeros = zeros[:, groups].to(weight.dtype)
        return (_rounded(weight / scales + zeros, scheme) - zeros) * scales

    def _scheme_of(self, module: str) -> WeightScheme:
        """Finds the scheme of a module whose tensors show that it is compressed."""
        schemes = self._stored.schemes
        scheme = schemes[0] if len(schemes) == 1 else self._stored.scheme_for(module, _class_of(module))
        if scheme is None:
            raise BadInputError(f"{module} is stored quantised, but none of the quantization_config's targets has it")
        return scheme

    def _scale_name(self, module: str) -> str | None:
        return next((name for name in (f"{module}.weight_scale_inv", f"{module}.weight_scale") if name in self), None)

    def _scales(self, module: str, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Reads the scales as [outputs, groups], and each input's group."""
        name = self._scale_name(module) or f"{module}.weight_scale"
        stored = self.raw(name)
        if not stored.is_floating_point():
            raise BadInputError(f"the scale {name} is stored as {stored.dtype}, which is not supported")
        block = self._block_of(module)
        scales = _for_each_output(name, stored, shape[0], block)
        if not block:
            return scales, self._groups(module, "weight_g_idx", scales, shape[1])
        if scales.shape[1] != -(-shape[1] // block[1]):
            raise BadInputError(f"{name} has shape {list(stored.shape)}, which does not fit blocks of {list(block)}")
        return scales, torch.arange(shape[1]) // block[1]

    def _zeros(self, module: str, shape: tuple[int, int]) -> Tensor:
        name = f"{module}.weight_zero_point"
        return _for_each_output(name, self.raw(name), shape[0], self._block_of(module))

    def _block_of(self, module: str) -> tuple[int, int] | None:
        return self._scheme_of(module).block if any(scheme.block for scheme in self._stored.schemes) else None

    def _groups(self, module: str, index: str, scales: Tensor, inputs: int) -> Tensor:
        """Returns each input's group. Groups are equal runs, unless the tensor `index` reorders them (act-order)."""
        if f"{module}.{index}" in self:
            groups = self.raw(f"{module}.{index}").long()
            if groups.min() >= 0:
                return groups
        if inputs % scales.shape[1]:
            raise BadInputError(f"{module} has {inputs} inputs, which its {scales.shape[1]} groups do not divide")
        return torch.arange(inputs) // (inputs // scales.shape[1])


def _class_of(module: str) -> str:
    return "Embedding" if _EMBEDDING.fullmatch(plain_name(module)) else "Linear"


def _for_each_output(name: str, values: Tensor, outputs: int, block: tuple[int, int] | None) -> Tensor:
    """Expands per-tensor, per-channel, per-group or per-block scales or zeros to [outputs, groups]."""
    grid = values.float().reshape(-1, 1) if values.ndim < 2 else values.float()
    block_height = block[0] if block else outputs // len(grid)
    if not block_height or len(grid) != -(-outputs // block_height):
        raise BadInputError(f"{name} has shape {list(values.shape)}, which does not fit {outputs} outputs")
    return grid.repeat_interleave(block_height, 0)[:outputs]


def _grouped(levels: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Stored:
    """Returns the matrix in our 4-bit format if its groups fit that, or else as floats."""
    layout = LAYOUTS["q4_1"]
    size = layout.group
    inputs = levels.shape[1]
    scales = scales.float()
    offsets = -scales * zeros
    is_in_runs = inputs % size == 0 and torch.equal(groups, groups[::size].repeat_interleave(size))
    if bits == 4 and is_in_runs and (scales >= 0).all():
        grids = [part[:, groups[::size]].half() for part in (scales, offsets)]
        return Quantized(layout, inputs, levels.byte(), *grids)
    return (levels * scales[:, groups] + offsets[:, groups]).half()


def _rounded(values: Tensor, scheme: WeightScheme) -> Tensor:
    if scheme.is_float:
        limit = torch.finfo(torch.float8_e4m3fn).max
        return values.clamp(-limit, limit).to(torch.float8_e4m3fn).to(values.dtype)
    half = 2 ** (scheme.bits - 1)
    return values.clamp(-half, half - 1).round()


def _in_awq_order(values: Tensor) -> Tensor:
    return values.view(len(values), -1, 8)[:, :, _AWQ_NIBBLES].flatten(1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Splits integers into values of 4 or 8 bits, along the last axis and lowest bits first."""
    values = words.contiguous().view(torch.uint8)
    if bits == 4:
        values = torch.stack([values & 15, values >> 4], -1).flatten(-2)
    return values.short()


def _check_shape(module: str, values: Tensor, shape: tuple[int, int]) -> None:
    if values.shape != shape:
        raise BadInputError(f"the weight {module} has shape {list(values.shape)}, but the config implies {list(shape)}")
