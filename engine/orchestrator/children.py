"""One child process as its parent sees it: its links, and whether it is dead or hung."""

import logging
import shutil
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from continuo.engine.orchestrator.launching import Process
from continuo.engine.orchestrator.sockets import Network, ParentAddress, Sender, SocketFactory
from continuo.managers.control_messages import ON_CONTROL, ChildReport, Failure, Heartbeat, Hello, Log, Ready, Usage
from continuo.managers.messages import TextBatch

FAILED_LOAD_WEIGHT = 3  # an error that a child reports while loading is unlikely to pass
_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.1, 5.0


def restart_delay(failures: int) -> float:
    return min(_FIRST_DELAY_S * 2.0 ** min(failures - 1, 16), _LONGEST_DELAY_S) if failures else 0


class Fault(NamedTuple):
    cause: str
    report: str  # the same for the log, with any traceback
    text: str = ""  # the child's own words, if it had any
    is_bad_input: bool = False
    may_be_caused_by_request: bool = True
    is_secondary: bool = False
    last_heard: float = float("inf")  # unknown for a child that reported its own failure


class Patience(NamedTuple):
    """In seconds."""

    silence: float  # 0 turns this and the next off
    loading: float
    placing: float


class Child:
    def __init__(
        self,
        name: str,
        role: str,
        serial: int,
        links: SocketFactory,
        network: Network | None,
        start: Callable[[ParentAddress], Process],
    ) -> None:
        self.name, self.role, self.serial, self._links = name, role, serial, links
        self.hello: Hello | None = None
        self.ready: Ready | None = None
        self.news: list[ChildReport] = []
        self.usage, self.heard_at = Usage(), time.monotonic()
        is_detokenizer = role == "detokenizer"  # it always runs on this machine
        self.control = links.receiver(f"control-{serial}", ON_CONTROL, is_local=is_detokenizer)
        self.text = (
            links.receiver(f"text-{serial}", TextBatch, is_paced=True, is_local=True) if is_detokenizer else None
        )
        self._inbox: Sender | None = None
        self._unsent: list[msgspec.Struct] = []
        self._failure: Failure | None = None
        self._silent_s, self._loading_s, self._unplaced_s, self._checked_at = 0.0, 0.0, 0.0, time.monotonic()
        try:
            self.process = start(ParentAddress(self.control.address, self.text.address if self.text else "", network))
        except BaseException:
            self._close_links()
            raise

    @property
    def pid(self) -> int:
        return self.process.pid or (self.hello.pid if self.hello else 0)

    def send(self, message: msgspec.Struct) -> None:
        if self._inbox:
            return self._inbox.send(message)
        self._unsent.append(message)

    def read_control(self) -> None:
        while self.control.has_message():
            self.heard_at = time.monotonic()
            match message := self.control.receive():
                case Heartbeat():
                    self._silent_s, self.usage = 0.0, message.usage
                case Hello():
                    self.hello, self._inbox = message, self._links.sender(message.inbox)
                    while self._unsent:
                        self._inbox.send(self._unsent.pop(0))
                case Ready():
                    self.ready = message
                case Log():
                    logging.getLogger(message.logger).log(message.level, "%s", message.text)
                case Failure():
                    self._failure = message
                case _:
                    self.news.append(message)

    def fault(self, patience: Patience, has_order: bool) -> Fault | None:
        ending = self.process.ending()
        if ending is None and self._inbox and self._inbox.was_cut():
            ending = "has dropped its link: it has died, or its machine or the network has"
        if ending is not None and not (isinstance(ending, int) and ending < 0) and not self._failure:
            self.control.socket.poll(100)  # its own last words explain more
        self.read_control()
        subject = f"the {self.name} process"
        if failure := self._failure:
            cause = f"{subject} failed: {failure.text}"
            return Fault(
                cause,
                f"{failure.traceback}{cause}",
                failure.text,
                failure.is_bad_input,
                is_secondary=failure.is_secondary,
            )
        how = self._hang(patience, has_order or not self.ready) if ending is None else _describe(ending)
        # A request can run a worker out of memory, but nothing that a detokenizer is sent gets it killed.
        is_stray = self.role == "detokenizer" and ending == -signal.SIGKILL
        cause = f"{subject} {how}"
        return Fault(cause, cause, may_be_caused_by_request=not is_stray, last_heard=self.heard_at) if how else None

    def stop(self, folder: Path) -> None:
        self.process.stop()
        self._close_links()
        for path in folder.glob(f"*-{self.serial}"):
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)

    def _hang(self, patience: Patience, is_loading: bool) -> str | None:
        # Time in which this process did not run either, as in a paused container, does not count.
        now = time.monotonic()
        elapsed, self._checked_at = min(now - self._checked_at, 1.0), now
        if not (self.hello or self.process.is_placed()):
            self._unplaced_s += elapsed
            how = f"found no room on the cluster in {patience.placing:g} s (--placement-timeout)"
            return how if self._unplaced_s > patience.placing else None
        self._loading_s = self._loading_s + elapsed if is_loading else 0.0
        # A loading child sends no beats: one import can hold the GIL for as long as a slow disk takes.
        self._silent_s = self._silent_s + elapsed if not is_loading or self.process.is_stopped() else 0.0
        if patience.silence and self._silent_s > patience.silence:
            return f"made no progress for {patience.silence:g} s (--watchdog-timeout)"
        if patience.silence and self._loading_s > patience.loading:
            return f"was still loading after {patience.loading:.0f} s"
        return None

    def _close_links(self) -> None:
        for end in (self._inbox, self.control, self.text):
            if end:
                end.close()


def _describe(ending: int | str) -> str:
    if isinstance(ending, str) or ending >= 0:
        return ending if isinstance(ending, str) else f"exited with {ending}"
    hint = "; it may have run out of memory" if ending == -signal.SIGKILL else ""
    return f"was killed by signal {-ending} ({signal.strsignal(-ending)}){hint}"
