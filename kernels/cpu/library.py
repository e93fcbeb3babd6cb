"""Loads the C++ kernels and declares their C interface, which native/library.cpp defines."""

import ctypes
import functools
import platform
from ctypes import POINTER, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any

from continuo.configs.errors import BadInputError
from continuo.kernels.cpu.interface import OP_ARGUMENTS, FormatName, PieceArgs, SampleArgs, SideCall, Source

# Indexed by continuo_processor_level.
INSTRUCTION_SETS = (
    ("portable", "avx2", "avx512", "avx512vnni", "avx512bf16", "amx")
    if platform.machine() == "x86_64"
    else ("portable", "neon")
)
# These add a few instructions to the avx512vnni library. `Extension` in native/format.h has the numbers.
EXTENSIONS = {"avx512bf16": 1, "amx": 2}


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "processor_level": (c_int,),
    "panel_width": (c_int,),
    "find_format": (c_int, c_void_p, POINTER(FormatName)),
    "packed_bytes": (c_int64, c_int, c_int, c_int),
    "new_context": (c_void_p, c_int, c_int),
    "pin_thread": (None, c_void_p, c_int, c_void_p, c_int),
    "free_context": (None, c_void_p),
    "new_program": (c_void_p,),
    "free_program": (None, c_void_p),
    "run": (None, c_void_p, c_void_p, c_int, c_int, c_int),
    "run_beside": (None, c_void_p, c_void_p, c_int, c_int, c_int, SideCall),
    "progress": (c_int64, c_void_p),
    "pack": (c_int, c_void_p, POINTER(PieceArgs), POINTER(Source)),
    "sample": (None, c_void_p, POINTER(SampleArgs)),
    **{op: (None, c_void_p, POINTER(arguments)) for op, arguments in OP_ARGUMENTS.items()},
}


def supported_instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this processor runs, slowest first."""
    return INSTRUCTION_SETS[: _open("portable").continuo_processor_level() + 1]


def load_library(instruction_set: str) -> ctypes.CDLL:
    supported = supported_instruction_sets()
    if instruction_set not in supported:
        raise BadInputError(f"this processor cannot run the {instruction_set} kernels; it runs {', '.join(supported)}")
    return _open("avx512vnni" if instruction_set in EXTENSIONS else instruction_set)


@functools.cache
def _open(instruction_set: str) -> ctypes.CDLL:
    path = Path(__file__).with_name(f"libcontinuo_{instruction_set}.so")
    if not path.exists():
        raise BadInputError(
            f"the CPU kernels are not built: {path} is missing. Install the package with a C++ compiler at hand, "
            "or run the slow path with `--kernels reference`."
        )
    library = ctypes.CDLL(str(path))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"continuo_{name}")
        function.restype = result
        function.argtypes = arguments
    return library
