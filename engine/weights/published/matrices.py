"""Reads one matrix's tensors, and hands them to the code for their format.

The tensors say how a matrix is stored. The config adds only what they cannot show: the size of a block, and the bits of
integers that are packed into words.
"""

import torch
from torch import Tensor

from continuo.configs.errors import BadInputError
from continuo.configs.model import StoredQuantization, WeightScheme
from continuo.engine.weights.published.floats import fp4_matrix, fp8_matrix
from continuo.engine.weights.published.integers import integer_matrix, unpack, unpack_awq
from continuo.engine.weights.published.names import global_scale_name, levels_name, module_of, scale_name
from continuo.engine.weights.published.scales import (
    Grid,
    ScaledLevels,
    Shape,
    check_finite,
    check_shape,
    scale_values,
    spread,
)
from continuo.engine.weights.published.schemes import class_of
from continuo.engine.weights.published.uncompressed import rounded
from continuo.engine.weights.source import SafetensorsWeights
from continuo.kernels.quantize import Stored, as_floats


class MatrixReader:
    """Each matrix comes in a layout, or in float32 if it fits none."""

    def __init__(self, files: SafetensorsWeights, stored: StoredQuantization) -> None:
        self._files = files
        self._stored = stored

    def matrix(self, name: str, shape: Shape) -> Stored:
        module = module_of(name)
        if f"{module}.qweight" in self._files:
            return self._awq_or_gptq(module, shape)
        matrix = self.decode(name, self.scaled_levels(name), shape)
        # ModelOpt's AWQ and SmoothQuant multiply the inputs by these. No layout has a scale for each input.
        if (factors_name := f"{module}.pre_quant_scale") in self._files:
            factors = self._files.raw(factors_name)
            check_shape(factors_name, factors.shape, shape[1:])
            return as_floats(matrix).mul_(scale_values(factors_name, factors))
        return matrix

    def scaled_levels(self, name: str) -> ScaledLevels:
        """Reads the tensors of a matrix or a stack. FP4 comes as unsigned bytes, however it is stored."""
        found = levels_name(self._files, name) or name
        levels = self._files.raw(found)
        found_scale = scale_name(self._files, name)
        if found_scale is None:
            raise BadInputError(f"the weight {found} is stored as {levels.dtype}, but has no scale beside it")
        scales = self._files.raw(found_scale)
        if found.endswith("_blocks"):  # which has an axis for the bytes of a group
            levels = levels.flatten(2)
        if self._is_fp4(levels):
            return ScaledLevels(found, levels.view(torch.uint8), found_scale, scales, None, self._global_scales(name))
        scheme = self._scheme_among(name, levels.is_floating_point())
        return ScaledLevels(found, levels, found_scale, scales, scheme.block if scheme else None)

    def decode(self, name: str, stored: ScaledLevels, shape: Shape) -> Stored:
        dtype = stored.levels.dtype
        if dtype in (torch.int8, torch.int32):
            return self._integers(name, stored, shape)
        if dtype != torch.uint8 and not (dtype.is_floating_point and dtype.itemsize == 1):
            raise BadInputError(f"the weight {stored.name} is stored as {dtype}, which is not supported")
        matrix = fp4_matrix(stored, shape) if dtype == torch.uint8 else fp8_matrix(stored, shape)
        zeros = self._zeros(name, stored, shape)
        if zeros and zeros.values.any():
            return as_floats(matrix) - zeros.by_input() * stored.grid(shape).by_input()
        return matrix

    def uncompressed(self, name: str, weight: Tensor) -> Tensor:
        """Returns what floats mean that were saved beside their scales."""
        files = self._files
        if self._stored.status == "compressed":
            raise BadInputError(
                f"the quantization_config says that the weights are compressed, but {name} is stored as "
                f"{files.stored_dtype(name)} beside a scale, so it is not known whether to apply that"
            )
        module = module_of(name)
        scheme = self._stored.scheme_for([module], class_of(module))
        is_fp4 = scheme is not None and scheme.is_float and scheme.bits == 4
        if self._stored.status == "decompressed" or scheme is None:
            endings = ("_scale", "_zero_point", "_g_idx", *(["_global_scale"] if is_fp4 else []))
            files.unread -= {name + ending for ending in endings}
            return weight
        shape = (len(weight), weight.shape[1])
        stored = ScaledLevels(name, weight, f"{name}_scale", files.raw(f"{name}_scale"), scheme.block)
        grid = self._in_stored_order(stored.grid(shape), f"{name}_g_idx")
        scales = grid.by_input().to(weight.dtype)
        if is_fp4 and f"{name}_global_scale" in files:
            scales = scales / files.raw(f"{name}_global_scale")
        if not (scales.isfinite().all() and scales.all()):
            raise BadInputError(f"the scales of {name} hold zero, NaN or infinity, so they were never calibrated")
        zeros = self._zeros(name, stored, shape)
        by_input = zeros.values[:, grid.groups] if zeros else torch.zeros(())
        return rounded(weight, scales, by_input.to(weight.dtype), scheme)

    def stored_shape(self, name: str) -> Shape:
        """Returns a matrix's outputs and inputs, as its own tensors give them."""
        found = levels_name(self._files, name) or name
        levels = self._files.peek(found)
        rows, columns = levels.shape
        if found.endswith(".qweight"):
            per_word = 32 // self._packed_bits(name)
            return (columns * per_word, rows) if self._stored.method == "awq" else (columns, rows * per_word)
        if levels.dtype == torch.int32:
            return rows, int(self._files.raw(f"{name}_shape")[1])
        return rows, 2 * columns if self._is_fp4(levels) else columns

    def scheme_of(self, name: str, levels: Tensor) -> WeightScheme | None:
        """Returns the scheme of these levels without reading them, or None if they will be widened."""
        if f"{module_of(name)}.pre_quant_scale" in self._files and not self.has_integers(name):
            return None
        if self._is_fp4(levels):
            return WeightScheme(4, is_float=True, block=(1, 16 if global_scale_name(self._files, name) else 32))
        is_float = levels.is_floating_point()
        if is_float and levels.dtype != torch.float8_e4m3fn:
            return None
        return self._scheme_among(name, is_float) or WeightScheme(8, is_float)

    def has_integers(self, name: str) -> bool:
        levels = self._files.peek(levels_name(self._files, name) or name)
        return not (levels.is_floating_point() or self._is_fp4(levels))

    def _is_fp4(self, levels: Tensor) -> bool:
        is_in_signed_bytes = levels.dtype == torch.int8 and self._stored.method == "fp8"  # as transformers takes them
        return levels.dtype in (torch.uint8, torch.float4_e2m1fn_x2) or is_in_signed_bytes

    def _scheme_among(self, name: str, is_float: bool) -> WeightScheme | None:
        """Finds a matrix's scheme among the config's FP8 ones, or among its integer ones."""
        schemes = [one for one in self._stored.schemes if one.is_float == is_float and (one.bits == 8 or not is_float)]
        if len(schemes) <= 1:
            return next(iter(schemes), None)
        module = module_of(name)
        scheme = self._stored.scheme_for([module], class_of(module))
        return scheme if scheme in schemes else None

    def _packed_bits(self, name: str) -> int:
        scheme = self._scheme_among(name, is_float=False)
        if scheme is None:
            raise BadInputError(f"{name} is stored as packed integers, but the config has no such scheme for it")
        return scheme.bits

    def _global_scales(self, name: str) -> Tensor | None:
        """Returns NVFP4's second factor. ModelOpt stores that, and compressed-tensors its reciprocal."""
        found = global_scale_name(self._files, name)
        if found is None:
            return None
        values = scale_values(found, self._files.raw(found))
        if found.endswith("_global_scale"):
            values = 1 / values
            check_finite(f"the reciprocal of {found}", values)
        return values

    def _integers(self, name: str, stored: ScaledLevels, shape: Shape) -> Stored:
        """Reads signed bytes, or the words of compressed-tensors' pack-quantized format."""
        outputs, inputs = shape
        if stored.levels.dtype == torch.int8:
            bits = 8
            levels = stored.levels.view(torch.uint8) ^ 128
        else:
            bits = self._packed_bits(name)
            levels = unpack(stored.levels, bits)
            if levels.shape[1] - inputs < 32 // bits:
                levels = levels[:, :inputs]  # without the last word's padding
        check_shape(stored.name, levels.shape, shape)
        zeros_name = f"{name}_zero_point"
        zeros = None
        if zeros_name in self._files and self._files.stored_dtype(zeros_name) == torch.int32:
            zeros = unpack(self._files.raw(zeros_name).T, bits).T[:outputs]
        elif signed := self._zeros(name, stored, shape):
            zeros = signed.values + 2 ** (bits - 1)
        return integer_matrix(levels, self._in_stored_order(stored.grid(shape), f"{name}_g_idx"), zeros, bits)

    def _awq_or_gptq(self, module: str, shape: Shape) -> Stored:
        files = self._files
        method = self._stored.method
        if method not in ("awq", "gptq", "gptq_v2"):
            raise BadInputError(f"{module} has a qweight, which a checkpoint of quant_method {method} does not have")
        (scheme,) = self._stored.schemes
        words = files.raw(f"{module}.qweight")
        packed_zeros = files.raw(f"{module}.qzeros")
        levels = unpack_awq(words).T if method == "awq" else unpack(words.T, scheme.bits)
        zeros = unpack_awq(packed_zeros) if method == "awq" else unpack(packed_zeros, scheme.bits)
        if method == "gptq":  # the first version of the format stores each zero point less one
            zeros = (zeros + 1) & (2**scheme.bits - 1)
        # Older GPTQ tools wrote a bias of zeros for a layer that has none.
        bias = f"{module}.bias"
        if bias in files.unread and files.raw(bias).any():
            files.unread.add(bias)  # a real one: unless the model reads it, the checkpoint is refused
        check_shape(module, levels.shape, shape)
        found = f"{module}.scales"
        scales = spread(found, scale_values(found, files.raw(found)).T, shape, scheme.block)
        check_shape(f"{module}.qzeros, once unpacked,", zeros.T.shape, scales.values.shape)
        return integer_matrix(levels, self._in_stored_order(scales, f"{module}.g_idx"), zeros.T, scheme.bits)

    def _zeros(self, name: str, stored: ScaledLevels, shape: Shape) -> Grid | None:
        found = f"{name}_zero_point"
        return spread(found, self._files.raw(found), shape, stored.block) if found in self._files else None

    def _in_stored_order(self, grid: Grid, index_name: str) -> Grid:
        """Groups are runs of inputs, unless an index gives each input's group (act-order)."""
        if index_name not in self._files:
            return grid
        groups = self._files.raw(index_name).long()
        check_shape(index_name, groups.shape, grid.groups.shape)
        return grid._replace(groups=groups) if groups.min() >= 0 else grid
