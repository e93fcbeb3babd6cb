"""The file of results, which is also the only record of progress.

Rows are appended as they finish. A later run keeps the successful ones and runs the other lines again. The file is
rewritten only by a rename, so a kill at any moment leaves at most a torn last row.
"""

import contextlib
import fcntl
import json
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from continuo.entrypoints.batch.jobs import ROW_FORMAT_VERSION, ROW_ID_PREFIX, Job
from continuo.entrypoints.batch.provenance import Provenance, differences

_ROW_START = b'{"id":"' + ROW_ID_PREFIX.encode()
_VERSION = re.compile(rf"{ROW_ID_PREFIX}(\d{{1,9}})_")


class OutputFile:
    """The output file, locked against other runs. Opening it changes no row."""

    def __init__(self, path: Path, jobs: list[Job]) -> None:
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} must be a regular file, so that a run can resume from it")
        self._path = path.resolve()
        self._temp_path = self._path.with_name(f".{self._path.name}.part")
        self._order = [job.id for job in jobs]
        self._file = _open_locked(self._path, "a+b")
        self.spans: dict[str, tuple[int, int]] = {}  # each row's offset and size, by its job's id
        self.num_version_1_rows = 0
        self._provenances: list[Provenance] = []
        self._has_rows_to_drop = False
        try:
            self._temp_path.unlink(missing_ok=True)  # a killed run's
            self._read_earlier_rows(jobs)
        except BaseException:
            self.close()
            raise

    def check_provenance(self, now: Provenance) -> None:
        """Refuses to go on if another model, or other settings, made any of the earlier rows."""
        for earlier in self._provenances:
            if found := differences(earlier, now):
                raise ValueError(
                    f"{self._path} has rows that were made with {', and '.join(found)}. "
                    "Name another output file, or use the same model and settings"
                )

    def drop_failed_rows(self) -> None:
        """Removes the rows that are torn, repeated or hold an error. Call it before the first `append`."""
        if self._has_rows_to_drop:
            self._rewrite()

    def append(self, job_id: str, row: bytes) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self.spans[job_id] = offset, len(row) + 1
        self._file.write(row + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def sort(self) -> None:
        """Puts the rows in the order of the input. If that fails, the file is as it was."""
        if list(self.spans) != self._order:
            self._rewrite()

    def close(self) -> None:
        _close(self._file)

    def _read_earlier_rows(self, jobs: list[Job]) -> None:
        job_ids = {row_id: job.id for job in jobs if not job.problem for row_id in (job.id, job.version_1_id)}
        offset = self._file.seek(0)
        for number, data in enumerate(self._file, start=1):
            try:
                row = _successful_row(data)
                if row and row["id"] not in job_ids:
                    raise _ForeignRowError
                if row and job_ids[row["id"]] not in self.spans and data.endswith(b"\n"):
                    self._note_provenance(row)
                    self.spans[job_ids[row["id"]]] = offset, len(data)
                else:
                    self._has_rows_to_drop = True
            except (_ForeignRowError, msgspec.ValidationError):
                raise ValueError(
                    f"{self._path}, line {number} is no result of this input and this model, and would be lost. "
                    "Name another output file, or remove that line"
                ) from None
            except ValueError as error:
                raise ValueError(f"{self._path}, line {number}: {error}") from None
            offset += len(data)

    def _note_provenance(self, row: dict[str, Any]) -> None:
        if row["id"].startswith(f"{ROW_ID_PREFIX}1_"):
            self.num_version_1_rows += 1
            return
        provenance = msgspec.convert(row.get("made_by"), Provenance)
        if provenance not in self._provenances:
            self._provenances.append(provenance)

    def _rewrite(self) -> None:
        temp_file = _open_locked(self._temp_path, "x+b")
        try:
            os.fchmod(temp_file.fileno(), os.fstat(self._file.fileno()).st_mode)
            spans = self._copy_rows(temp_file)
            temp_file.flush()
            os.fsync(temp_file.fileno())
            self._temp_path.replace(self._path)
        except BaseException:
            _close(temp_file)
            self._temp_path.unlink(missing_ok=True)
            raise
        self._file.close()
        self._file = temp_file
        self.spans = spans
        self._has_rows_to_drop = False

    def _copy_rows(self, target: BinaryIO) -> dict[str, tuple[int, int]]:
        spans = {}
        for job_id in filter(self.spans.__contains__, self._order):
            offset, size = self.spans[job_id]
            spans[job_id] = target.tell(), size
            target.write(os.pread(self._file.fileno(), size, offset))
        return spans


class _ForeignRowError(Exception):
    """The file has a line that no run of this input wrote."""


def _successful_row(data: bytes) -> dict[str, Any] | None:
    """Returns a parsed row, or None for a row of ours that is torn or holds an error."""
    try:
        row: dict[str, Any] = json.loads(data)
        version = _VERSION.match(row["id"])
        has_failed = bool(row["error"])
    except (ValueError, KeyError, TypeError, RecursionError):
        start = data.strip(b"\0 \r\n")  # a power cut can leave zeros
        if start.startswith(_ROW_START) or _ROW_START.startswith(start):
            return None
        raise _ForeignRowError from None
    if not version:
        raise _ForeignRowError
    if int(version[1]) > ROW_FORMAT_VERSION:
        raise ValueError(f"it has format version {version[1]}, and this Continuo reads up to {ROW_FORMAT_VERSION}")
    return None if has_failed else row


def _open_locked(path: Path, mode: Literal["a+b", "x+b"]) -> BinaryIO:
    file = path.open(mode)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise ValueError(f"another run is writing {path}") from None
    return file


def _close(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a full disk has been reported already
        file.close()
