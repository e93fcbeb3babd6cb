"""A fixed ring of slots in shared memory, which its owner fills and others on the host read.

The memory has no name in any file system, so it goes with the last process that maps it, however that one ends. Each
filling has a stamp of its own. A reader checks it after copying, so one that came late finds out.
"""

import contextlib
import functools
import itertools
import mmap
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import numpy as np

from continuo.engine.orchestrator.transport.tensor_rows import Bytes

NUM_SLOTS, SLOT_BYTES = 4, 8 << 20
_HEADER_BYTES = 4096


class Slot(NamedTuple):
    ring: str  # a path at which to open it
    ring_id: int  # paths are used again
    place: int
    stamp: int


@functools.cache
def host_id() -> str:
    """The same in processes that can open one another's rings. Empty where there are none."""
    with contextlib.suppress(OSError):
        spaces = [str(Path("/proc/self/ns", name).readlink()) for name in ("pid", "net")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text(), str(os.geteuid()), *spaces])
    return ""


class _Memory:
    def __init__(self, descriptor: int, access: int) -> None:
        whole = np.frombuffer(mmap.mmap(descriptor, _HEADER_BYTES + NUM_SLOTS * SLOT_BYTES, access=access), np.uint8)
        self.stamps = whole[: 8 * NUM_SLOTS].view(np.uint64)
        self.slots: Bytes = whole[_HEADER_BYTES:].reshape(NUM_SLOTS, SLOT_BYTES)


class ShmRing(_Memory):
    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("continuo-ring"), "r+b", 0)
        self._file.truncate(_HEADER_BYTES + NUM_SLOTS * SLOT_BYTES)
        super().__init__(self._file.fileno(), mmap.ACCESS_WRITE)
        self._path, self._id = f"/proc/{os.getpid()}/fd/{self._file.fileno()}", secrets.randbits(62)
        self._stamps = itertools.count(self._id + 1)
        self.taken: dict[Slot, int] = {}  # with the shipment that each is for

    def take(self, transfer_id: int) -> Slot | None:
        if not (free := set(range(NUM_SLOTS)) - {slot.place for slot in self.taken}):
            return None
        slot = Slot(self._path, self._id, min(free), next(self._stamps))
        self.stamps[slot.place], self.taken[slot] = slot.stamp, transfer_id  # before a byte of the old filling changes
        return slot

    def close(self) -> None:
        self._file.close()


class ShmRingReader(_Memory):
    def __init__(self, slot: Slot) -> None:
        with Path(slot.ring).open("rb") as file:
            super().__init__(file.fileno(), mmap.ACCESS_READ)
        self.id = slot.ring_id

    def still_holds(self, slot: Slot) -> bool:
        return bool(self.stamps[slot.place] == slot.stamp)
