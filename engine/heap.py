"""The C library's heap."""

import contextlib
import ctypes


def trim_heap() -> None:
    """Returns to the system the freed memory that glibc keeps for later. Other C libraries have no such call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
