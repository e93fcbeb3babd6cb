"""Where children run. This launcher keeps them on this machine, and ray_launching.py has the other."""

import contextlib
import itertools
import subprocess
from pathlib import Path
from typing import Protocol

import msgspec
import psutil

from continuo.configs.derived import Stage, stage_sizes
from continuo.configs.settings import EngineSettings
from continuo.engine.orchestrator import process
from continuo.engine.orchestrator.interpreter import start_module
from continuo.engine.orchestrator.sockets import PARENT_ADDRESS_VARIABLE, Network, ParentAddress
from continuo.managers.control_messages import DeviceAssignment

ENTRY_MODULE = ""


class Process(Protocol):
    @property
    def pid(self) -> int:
        """0 for one on another machine."""

    def is_placed(self) -> bool:
        """Whether it has a machine to run on."""

    def ending(self) -> int | str | None:
        """Its exit code, or how it was lost."""

    def is_stopped(self) -> bool: ...

    def stop(self) -> None: ...


class Launcher(Protocol):
    network: Network | None

    def reserve(self, worker: str, num_ranks: int) -> list[DeviceAssignment]:
        """Room for a worker, which it keeps through its restarts."""

    def start(self, worker: str, rank: int, serial: int, contact: ParentAddress) -> Process: ...

    def release(self, worker: str) -> None: ...


class LocalProcess:
    def __init__(self, role: str, serial: int, contact: ParentAddress, folder: Path | None) -> None:
        arguments = [role, str(serial), *([str(folder)] if folder else [])]
        variables = {PARENT_ADDRESS_VARIABLE: msgspec.json.encode(contact).decode()}
        self.popen = start_module(ENTRY_MODULE or process.ENTRY_MODULE, *arguments, variables=variables)
        self.pid = self.popen.pid

    def is_placed(self) -> bool:
        return True

    def ending(self) -> int | None:
        return self.popen.poll()

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)
        return False

    def stop(self) -> None:
        self.popen.kill()  # children hold nothing that needs saving, and this works on a stopped one too
        with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a driver, it may never go
            self.popen.wait(30)
        if self.popen.stdin:
            self.popen.stdin.close()


class LocalLauncher:
    network: Network | None = None

    def __init__(self, settings: EngineSettings, folder: Path) -> None:
        self._folder, self._num_first = folder, num_processes(settings)
        self._devices: dict[str, list[int]] = {}

    def reserve(self, worker: str, num_ranks: int) -> list[DeviceAssignment]:
        taken = set(itertools.chain(*self._devices.values()))
        self._devices[worker] = list(itertools.islice((i for i in itertools.count() if i not in taken), num_ranks))
        local_world_size = max(self._num_first, len(taken) + num_ranks)
        return [
            DeviceAssignment(device_index=index, local_world_size=local_world_size) for index in self._devices[worker]
        ]

    def start(self, worker: str, rank: int, serial: int, contact: ParentAddress) -> Process:
        return LocalProcess("worker", serial, contact, self._folder)

    def release(self, worker: str) -> None:
        self._devices.pop(worker, None)


def num_ranks(settings: EngineSettings, stage: Stage) -> int:
    return 1 if stage == "encode" else settings.tensor_parallel_size or 1


def num_processes(settings: EngineSettings) -> int:
    """Of the workers, at the start."""
    return sum(size * num_ranks(settings, stage) for stage, size in stage_sizes(settings).items())
