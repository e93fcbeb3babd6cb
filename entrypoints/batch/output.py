"""The file of results, which is also the only record of progress.

Rows are appended as they finish. A later run keeps the successful ones and runs the other lines again. The file is
rewritten only by a rename, so a kill at any moment leaves at most a torn last row.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from continuo.entrypoints.batch.jobs import ROW_ID_PREFIX, Job

_ROW_START = b'{"id":"' + ROW_ID_PREFIX.encode()


class OutputFile:
    def __init__(self, path: Path, jobs: list[Job]) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a regular file, so that a run can resume from it")
        self._path, self._order = path.resolve(), [job.id for job in jobs]
        self._file = _open_locked(self._path)
        self.places: dict[str, tuple[int, int]] = {}  # each row's offset and size, by id
        try:
            if not self._read_earlier_rows({job.id for job in jobs if not job.problem}):
                self._rewrite()
        except BaseException:
            self.close()
            raise

    def append(self, row_id: str, row: bytes) -> None:
        self.places[row_id] = self._file.seek(0, os.SEEK_END), len(row) + 1
        self._file.write(row + b"\n")
        self._file.flush()

    def finish(self) -> None:
        """Puts the rows in the order of the input."""
        self._rewrite()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported already
            self._file.close()

    def _read_earlier_rows(self, known: set[str]) -> bool:
        """Returns whether the file holds only rows to keep."""
        offset, is_clean = self._file.seek(0), True
        for number, data in enumerate(self._file, start=1):
            row_id = _successful_id(data)
            if row_id and row_id in known and row_id not in self.places and data.endswith(b"\n"):
                self.places[row_id] = offset, len(data)
            elif row_id is None or (row_id and row_id not in known):
                raise ValueError(
                    f"{self._path}, line {number} is no result of this input and this model, and would be lost. "
                    "Name another output file, or remove that line"
                )
            else:
                is_clean = False
            offset += len(data)
        return is_clean

    def _rewrite(self) -> None:
        draft = self._path.with_name(f".{self._path.name}.part")
        new, places = _open_locked(draft), {}
        new.truncate(0)
        os.fchmod(new.fileno(), os.fstat(self._file.fileno()).st_mode)
        for row_id, row in self._rows():
            places[row_id] = new.seek(0, os.SEEK_END), len(row)
            new.write(row)
        new.flush()
        os.fsync(new.fileno())
        draft.replace(self._path)
        self._file.close()
        self._file, self.places = new, places

    def _rows(self) -> Iterable[tuple[str, bytes]]:
        for row_id in filter(self.places.__contains__, self._order):
            offset, size = self.places[row_id]
            yield row_id, os.pread(self._file.fileno(), size, offset)


def _successful_id(data: bytes) -> str | None:
    """Empty for a row of ours that is torn or holds an error, and None for anything foreign."""
    try:
        row = json.loads(data)
        return None if not row["id"].startswith(ROW_ID_PREFIX) else "" if row["error"] else str(row["id"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        begun = data.strip(b"\0 \r\n")  # a power cut can leave zeros
        return "" if begun.startswith(_ROW_START) or _ROW_START.startswith(begun) else None


def _open_locked(path: Path) -> BinaryIO:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"another run is writing {path}") from None
    return file
