"""The ctypes structs have the layout of the C++ ones."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from continuo.kernels.cpu import interface

SHARED = [
    interface.FormatName,
    interface.PieceArgs,
    interface.MatrixArgs,
    interface.Source,
    interface.CacheArgs,
    interface.ActivationArgs,
    interface.RoutingArgs,
    interface.RopeArgs,
    interface.Attention,
    interface.Batch,
    interface.SamplingTables,
]


def test_every_field_has_the_same_place_and_kind_in_both_languages():
    lines = ["#include <cstddef>", '#include "interface.h"', "using namespace continuo;"]
    for struct in (*SHARED, interface.SampleArgs, *interface.OP_ARGUMENTS.values()):
        name = struct.__name__
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for field, kind in struct._fields_:
            lines.append(f"static_assert(offsetof({name}, {field}) == {getattr(struct, field).offset});")
            lines.append(f"static_assert(sizeof({name}::{field}) == {ctypes.sizeof(kind)});")
            is_float = str(kind is ctypes.c_float).lower()
            lines.append(f"static_assert(std::is_same_v<decltype({name}::{field}), float> == {is_float});")
    native = Path(interface.__file__).with_name("native")
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", native, "-x", "c++", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_a_misspelled_field_is_refused():
    with pytest.raises(AttributeError, match="head_size"):
        interface.CacheArgs(head_size=64)
