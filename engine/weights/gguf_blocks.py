"""Takes the blocks of GGUF's quantised types apart into the arrays of `Quantized`. No value changes.

The gguf package only turns blocks into floats, so it serves the types that are widened, and the tests.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuo.configs.errors import BadInputError

Bytes = NDArray[np.uint8]
Arrays = dict[str, NDArray[Any]]  # by their names in `Quantized`, with a row for each block

_LARGEST_E8M0 = 252  # six times the next scale is past float32
_E4M3_NAN = 0x7F


def decode(type_name: str, blocks: Bytes) -> Arrays:
    """Takes [blocks, bytes]. Raises `BadInputError` for a scale that is not finite."""
    arrays = DECODERS[type_name](blocks)
    for array in arrays.values():
        if array.dtype == np.float16:
            check_finite(array.view(np.uint16), "F16", "a scale")
    return arrays


def widen(type_name: str, blocks: Bytes) -> NDArray[np.float32]:
    """Returns the values of a type that has no layout."""
    if type_name == "Q1_0":  # the package has no code for it. Each bit is the sign of the block's one value
        signs = 2 * np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32) - 1
        return signs * _half(blocks, 0)
    from gguf import GGMLQuantizationType, quants

    with np.errstate(invalid="ignore"):  # the caller refuses what is not finite
        return np.asarray(quants.dequantize(blocks, GGMLQuantizationType[type_name]), np.float32)


def check_finite(words: NDArray[Any], type_name: str, what: str = "a value") -> None:
    """Takes floats as unsigned integers, since numpy is slow with 16-bit floats."""
    exponent = {"F16": 0x7C00, "BF16": 0x7F80, "F32": 0x7F800000}[type_name]
    if (words & exponent).max() == exponent:
        raise BadInputError(f"has {what} that is not finite")


def _column(blocks: Bytes, start: int, size: int) -> Bytes:
    """Copies some bytes of each block. As one opaque element each, they copy several times faster."""
    return blocks[:, start : start + size].view(f"V{size}").copy().view(np.uint8)


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return _column(blocks, start, 2).view(np.float16)


def _fields(blocks: Bytes, start: int, size: int, bits: int, span: int) -> Bytes:
    """Unpacks fields of so many bits. Each `span` bytes hold that many fields in their lowest bits, then the next."""
    packed = _column(blocks, start, size)
    fields = np.empty((packed.size // span, 8 // bits), f"V{span}")
    for place in range(8 // bits):
        fields[:, place] = ((packed >> bits * place) & ((1 << bits) - 1)).reshape(-1).view(f"V{span}")
    return fields.view(np.uint8).reshape(len(blocks), -1)


def _nibbles(blocks: Bytes, start: int) -> Bytes:
    return _fields(blocks, start, 16, bits=4, span=16)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    high = np.unpackbits(_column(blocks, start, 4), bitorder="little").reshape(len(blocks), -1)
    return _joined(_nibbles(blocks, start + 4), high, 4)


def _joined(low: Bytes, high: Bytes, low_bits: int) -> Bytes:
    high *= 1 << low_bits  # numpy multiplies bytes faster than it shifts them
    low |= high
    return low


def _centred(six_bits: Bytes) -> NDArray[np.int8]:
    return six_bits.view(np.int8) - np.int8(32)


def _q2_k(blocks: Bytes) -> Arrays:
    both = _column(blocks, 0, 16)
    return {
        "codes": _fields(blocks, 16, 64, bits=2, span=32),
        "scales": both & 15,
        "offsets": both >> 4,
        "block_scales": _half(blocks, 80),
        "block_offsets": -_half(blocks, 82),
    }


def _q3_k(blocks: Bytes) -> Arrays:
    scales = _joined(_fields(blocks, 96, 8, bits=4, span=8), _fields(blocks, 104, 4, bits=2, span=4), 4)
    return {
        "codes": _joined(_fields(blocks, 32, 64, bits=2, span=32), _fields(blocks, 0, 32, bits=1, span=32), 2),
        "scales": _centred(scales),
        "block_scales": _half(blocks, 108),
    }


def _scales_of_k(blocks: Bytes) -> Arrays:
    """Q4_K's and Q5_K's. The last four groups have their high bits above the first four groups' six."""
    scales, offsets, lows = (_column(blocks, start, 4) for start in (4, 8, 12))

    def all_eight(first: Bytes, low: Bytes) -> Bytes:
        halves = [first & 63, _joined(low, first >> np.uint8(6), 4)]
        return np.concatenate([half.view(np.uint32) for half in halves], axis=1).view(np.uint8)

    return {
        "scales": all_eight(scales, lows & np.uint8(15)),
        "offsets": all_eight(offsets, lows >> np.uint8(4)),
        "block_scales": _half(blocks, 0),
        "block_offsets": -_half(blocks, 2),
    }


def _q5_k(blocks: Bytes) -> Arrays:
    codes = _joined(_fields(blocks, 48, 128, bits=4, span=32), _fields(blocks, 16, 32, bits=1, span=32), 4)
    return {"codes": codes, **_scales_of_k(blocks)}


def _q6_k(blocks: Bytes) -> Arrays:
    return {
        "codes": _joined(_fields(blocks, 0, 128, bits=4, span=64), _fields(blocks, 128, 64, bits=2, span=32), 4),
        "scales": _column(blocks, 192, 16).view(np.int8),
        "block_scales": _half(blocks, 208),
    }


def _iq4_xs(blocks: Bytes) -> Arrays:
    scales = _joined(_fields(blocks, 4, 4, bits=4, span=1), _fields(blocks, 2, 2, bits=2, span=1), 4)
    return {
        "codes": _fields(blocks, 8, 128, bits=4, span=16),
        "scales": _centred(scales),
        "block_scales": _half(blocks, 0),
    }


def _mxfp4(blocks: Bytes) -> Arrays:
    scales = _column(blocks, 0, 1)
    if scales.max() > _LARGEST_E8M0:
        raise BadInputError("has a scale that is not finite")
    return {"codes": _nibbles(blocks, 1), "scales": scales}


def _nvfp4(blocks: Bytes) -> Arrays:
    scales = _column(blocks, 0, 4)
    if scales.max() > _E4M3_NAN:
        raise BadInputError("has a negative scale")
    scales[scales == _E4M3_NAN] = 0  # as GGUF defines it
    return {"codes": _fields(blocks, 4, 32, bits=4, span=8), "scales": scales}


DECODERS: dict[str, Callable[[Bytes], Arrays]] = {
    "Q8_0": lambda blocks: {"codes": _column(blocks, 2, 32) ^ 128, "scales": _half(blocks, 0)},
    "Q5_0": lambda blocks: {"codes": _five_bits(blocks, 2), "scales": _half(blocks, 0)},
    "Q5_1": lambda blocks: {"codes": _five_bits(blocks, 4), "scales": _half(blocks, 0), "offsets": _half(blocks, 2)},
    "Q4_0": lambda blocks: {"codes": _nibbles(blocks, 2), "scales": _half(blocks, 0)},
    "Q4_1": lambda blocks: {"codes": _nibbles(blocks, 4), "scales": _half(blocks, 0), "offsets": _half(blocks, 2)},
    "Q6_K": _q6_k,
    "Q5_K": _q5_k,
    "Q4_K": lambda blocks: {"codes": _fields(blocks, 16, 128, bits=4, span=32), **_scales_of_k(blocks)},
    "Q3_K": _q3_k,
    "Q2_K": _q2_k,
    "IQ4_NL": lambda blocks: {"codes": _nibbles(blocks, 2), "scales": _half(blocks, 0)},
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
