"""One child process as its parent sees it: its links, and whether it is dead or hung."""

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from continuo.engine.orchestrator.interpreter import start_module
from continuo.engine.orchestrator.links import Beat, Failure, Links, Log, Ready
from continuo.engine.orders import Verdict

ENTRY_MODULE = "continuo.engine.orchestrator.child"
_LONGEST_FOLDER = 80  # a socket's whole path must fit in 104 bytes on macOS, and 108 on Linux


class Fault(NamedTuple):
    cause: str
    report: str  # the same for the log, with any traceback
    text: str = ""  # the child's own words, if it had any
    is_bad_input: bool = False
    may_be_a_requests: bool = True
    is_echo: bool = False


class Child:
    def __init__(self, name: str, role: str, serial: int, folder: Path, links: Links) -> None:
        self.name, self.role, self.serial = name, role, serial
        self.verdicts: list[Verdict] = []
        self.ready: Ready | None = None
        self.inbox = links.sender("requests" if role == "worker" else "tokens", serial)
        self.control = links.receiver("control", serial)
        self.text = links.receiver("text", serial) if role == "detokenizer" else None
        self._folder = folder
        self._failure: Failure | None = None
        self._silent_s, self._loading_s, self._checked_at = 0.0, 0.0, time.monotonic()
        self.process = start_module(ENTRY_MODULE, role, str(folder), str(serial))

    def read_control(self) -> None:
        while self.control.has_message():
            match message := self.control.receive():
                case Beat():
                    self._silent_s = 0.0
                case Ready():
                    self.ready = message
                case Verdict():
                    self.verdicts.append(message)
                case Log():
                    logging.getLogger(message.logger).log(message.level, "%s", message.text)
                case Failure():
                    self._failure = message

    def fault(self, timeout_s: float, longest_load_s: float, has_order: bool) -> Fault | None:
        if (code := self.process.poll()) is not None and code >= 0 and not self._failure:
            self.control.socket.poll(100)  # its own last words explain more than its exit code
        self.read_control()
        subject = f"the {self.name} process"
        if failure := self._failure:
            cause = f"{subject} failed: {failure.text}"
            return Fault(
                cause, f"{failure.traceback}{cause}", failure.text, failure.is_bad_input, is_echo=failure.is_echo
            )
        how = (
            self._hang(timeout_s, longest_load_s, has_order or not self.ready) if code is None else _describe_exit(code)
        )
        # A request can run a worker out of memory, but nothing that a detokenizer is sent gets it killed.
        is_stray = self.role == "detokenizer" and code == -signal.SIGKILL
        return Fault(f"{subject} {how}", f"{subject} {how}", may_be_a_requests=not is_stray) if how else None

    def _hang(self, timeout_s: float, longest_load_s: float, is_loading: bool) -> str | None:
        # Time in which this process did not run either, as in a paused container, does not count.
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1.0), now
        self._loading_s = self._loading_s + elapsed if is_loading else 0.0
        # A loading child sends no beats: one import can hold the GIL for as long as a slow disk takes.
        self._silent_s = self._silent_s + elapsed if not is_loading or self._is_stopped() else 0.0
        if timeout_s and self._silent_s > timeout_s:
            return f"made no progress for {timeout_s:g} s (--watchdog-timeout)"
        if timeout_s and self._loading_s > longest_load_s:
            return f"was still loading after {longest_load_s:.0f} s"
        return None

    def _is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)
        return False

    def stop(self) -> None:
        self.process.kill()  # children hold nothing that needs saving, and this works on a stopped one too
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it may never go
            self.process.wait(30)
        if self.process.stdin:
            self.process.stdin.close()
        for end in (self.inbox, self.control, self.text):
            if end:
                end.socket.close(linger=0)
        for path in self._folder.glob(f"*-{self.serial}"):
            path.unlink(missing_ok=True)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with {code}"
    hint = "; it may have run out of memory" if code == -signal.SIGKILL else ""
    return f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"


def private_folder() -> Path:
    usual = tempfile.gettempdir()
    fits = usual.isascii() and len(usual) + len("/continuo-12345678") <= _LONGEST_FOLDER
    return Path(tempfile.mkdtemp(prefix="continuo-", dir=usual if fits else "/tmp"))


def restore_folder(folder: Path) -> None:
    """A cleaner of temporary files may have removed it."""
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} now belongs to another user")
