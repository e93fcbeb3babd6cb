"""The private folder that holds the socket files."""

import os
import tempfile
from pathlib import Path

_LONGEST_FOLDER = 80  # a socket's whole path must fit in 104 bytes on macOS, and 108 on Linux


def private_folder() -> Path:
    usual = tempfile.gettempdir()
    fits = usual.isascii() and len(usual) + len("/continuo-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="continuo-", dir=usual if fits else "/tmp"))


def restore_folder(folder: Path) -> None:
    """A cleaner of temporary files may have removed it."""
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} now belongs to another user")
