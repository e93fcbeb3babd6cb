"""Reads the matrices of AWQ, GPTQ, FP8 and compressed-tensors checkpoints.

All of them mean scale * (level - zero), with a scale for each group of inputs. 4-bit groups that are runs of our own
keep their levels. Any other matrix is handed on as floats.
"""

from pathlib import Path

import torch
from torch import Tensor

from continuo.configs.model import StoredQuantization
from continuo.engine.worker.weights import SafetensorsWeights
from continuo.kernels.quantize import GROUP_SIZES, Quantized, Weight, rows_of

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs
# The activations' and the cache's scales, shapes, and the zero biases that older GPTQ tools wrote.
_NOT_NEEDED = (".input_scale", ".input_scale_ub", ".input_zero_point", "_scale", ".weight_shape", "_proj.bias")


class QuantizedWeights(SafetensorsWeights):
    def __init__(self, folder: Path, dtype: torch.dtype | None, stored: StoredQuantization) -> None:
        super().__init__(folder, dtype)
        self._stored = stored
        self.unread = {name for name in self.unread if not name.endswith(_NOT_NEEDED)}

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{name}" in self for name in ("weight", "qweight", "weight_packed"))

    def read_matrix(self, module: str, outputs: int, inputs: int, rows: Tensor | None = None) -> Weight:
        whole = self._whole_matrix(module, outputs, inputs)
        return whole if rows is None else rows_of(whole, rows)

    def _whole_matrix(self, module: str, outputs: int, inputs: int) -> Weight:
        try:
            if f"{module}.qweight" in self:
                return self._awq_or_gptq(module, outputs, inputs)
            if f"{module}.weight_packed" in self:
                return self._packed(module, outputs, inputs)
            for name in (f"{module}.weight_scale_inv", f"{module}.weight_scale"):
                if name in self:
                    return self._scaled(module, self.raw(name), outputs, inputs)
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"the quantised weights of {module} do not fit one another: {error}") from None
        return super().read_matrix(module, outputs, inputs)

    def _awq_or_gptq(self, module: str, outputs: int, inputs: int) -> Weight:
        bits, method = self._stored.bits, self._stored.method
        words, zeros = self.raw(f"{module}.qweight"), _unpack(self.raw(f"{module}.qzeros"), bits)
        if method == "awq":
            levels, zeros = (
                own.view(len(own), -1, 8)[:, :, _AWQ_PLACES].flatten(1) for own in (_unpack(words, bits), zeros)
            )
            levels = levels.T
        else:
            levels = _unpack(words.T, bits)
            zeros = (zeros + (method == "gptq")) & (2**bits - 1)  # the first version stores each one less
        return self._grouped(module, levels, self.raw(f"{module}.scales").T, zeros.T, "g_idx", (outputs, inputs))

    def _packed(self, module: str, outputs: int, inputs: int) -> Weight:
        bits, scales = self._stored.bits, self.raw(f"{module}.weight_scale")
        levels = _unpack(self.raw(f"{module}.weight_packed"), bits)
        zeros = torch.full(scales.shape, 2 ** (bits - 1))
        if f"{module}.weight_zero_point" in self:
            zeros = _unpack(self.raw(f"{module}.weight_zero_point").T, bits).T[:outputs]
        levels = levels[:, :inputs] if levels.shape[1] - inputs < 32 // bits else levels  # the last word's padding
        return self._grouped(module, levels, scales, zeros, "weight_g_idx", (outputs, inputs))

    def _grouped(
        self, module: str, levels: Tensor, scales: Tensor, zeros: Tensor, index: str, shape: tuple[int, int]
    ) -> Weight:
        _check_shape(module, levels, shape)
        size = GROUP_SIZES[4]
        if f"{module}.{index}" in self:
            groups = self.raw(f"{module}.{index}").long()
        elif shape[1] % scales.shape[1]:
            raise ValueError(f"{module} has {shape[1]} inputs, which its {scales.shape[1]} groups do not divide")
        else:
            groups = torch.arange(shape[1]) // (shape[1] // scales.shape[1])
        scales, offsets = scales.float(), -scales.float() * zeros
        if (
            self._stored.bits == 4
            and shape[1] % size == 0
            and torch.equal(groups, groups[::size].repeat_interleave(size))
        ):
            own = [part[:, groups[::size], None].half() for part in (scales, offsets)]
            if (scales >= 0).all():
                return Quantized(levels.to(torch.int8).reshape(shape[0], -1, size), *own)
        return (levels * scales[:, groups] + offsets[:, groups]).half()

    def _scaled(self, module: str, scales: Tensor, outputs: int, inputs: int) -> Tensor:
        """One scale, or one for each output, each group or each block."""
        values = self.raw(f"{module}.weight")
        _check_shape(module, values, (outputs, inputs))
        if f"{module}.weight_zero_point" in self and self.raw(f"{module}.weight_zero_point").float().any():
            raise ValueError(f"{module} has 8-bit weights with zero points, which are not supported")
        scales = scales.float().reshape(-1, 1) if scales.ndim < 2 else scales.float()
        tall, wide = self._stored.block or (-(-outputs // len(scales)), -(-inputs // scales.shape[1]))
        spread = scales.repeat_interleave(tall, 0)[:outputs].repeat_interleave(wide, 1)[:, :inputs]
        return (values.float() * spread).half()


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first."""
    octets = words.contiguous().view(torch.uint8)
    return (torch.stack([octets & 15, octets >> 4], -1).flatten(-2) if bits == 4 else octets).short()


def _check_shape(module: str, values: Tensor, shape: tuple[int, int]) -> None:
    if values.shape != shape:
        raise ValueError(f"the weight {module} has shape {list(values.shape)}, but the config implies {list(shape)}")
