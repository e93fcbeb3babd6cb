"""The working folder, which may be deleted under a running server."""

import contextlib
import os

_first_folder = os.sep
with contextlib.suppress(OSError):
    _first_folder = os.getcwd()  # noqa: PTH109 - the callers want text


def working_folder() -> str:
    """Returns the working folder. If that is gone, returns the first one or the root: importing torch needs one."""
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:
        return _first_folder if os.path.isdir(_first_folder) else os.sep  # noqa: PTH112


def leave_deleted_folder() -> None:
    """Changes to a folder that exists, if the working one is gone. Only a server calls it, as it owns its process."""
    try:
        os.getcwd()  # noqa: PTH109
    except OSError:
        os.chdir(working_folder())
