"""The inline orchestrator on each rank of a group that torchrun started. There is no child process.

In a script, every rank has a caller, and they run in lockstep. In a server only rank 0 has, and the others follow it.
"""

import itertools
import os
import random
import secrets
import signal
from typing import Any

import msgspec
import torch
from torch import distributed
from torch.distributed.rendezvous import rendezvous

from continuo.configs.errors import EngineError
from continuo.configs.logs import configure_logging
from continuo.configs.model import ModelDescription
from continuo.configs.model_files import ModelFiles
from continuo.configs.settings import SETTINGS, EngineSettings
from continuo.engine.checkpoint.fetch import check_ranks, fetch
from continuo.engine.orchestrator.base import Listener
from continuo.engine.orchestrator.inline import InlineOrchestrator
from continuo.engine.orchestrator.leading import RankBroadcaster, follow
from continuo.engine.orchestrator.lockstep import Lockstep
from continuo.engine.orchestrator.ranks import DistributedRankGroup, RankError
from continuo.engine.worker.worker import Worker
from continuo.managers.control_messages import DeviceAssignment, WorkerState
from continuo.managers.vocabulary import Vocabulary

_ENGINES = itertools.count()
_MAY_DIFFER = ("model", "lora_modules", "threads", "log_level", "staging_dir", "gpu_memory_utilization", "ray_address")


class Membership:
    """This process's place in the group. Building it is a collective call on that group."""

    def __init__(self, settings: EngineSettings, group: Any = None) -> None:
        if not distributed.is_initialized():
            if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise ValueError("the spmd orchestrator needs torch.distributed: start the program with torchrun")
            store, rank, size = next(rendezvous("env://"))
            name = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')} {next(_ENGINES)}"
        else:
            group = group or distributed.group.WORLD
            store, rank, size, name = group.get_group_store(), group.rank(), group.size(), str(_shared_name(group))
        shard_size = settings.tensor_parallel_size or size
        if size % shard_size:
            raise ValueError(f"--tensor-parallel-size is {shard_size}, which does not divide the group's {size} ranks")
        self.settings = msgspec.structs.replace(settings, tensor_parallel_size=shard_size)
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
        host = "127.0.0.1" if size == 1 or local_world_size == int(os.environ.get("WORLD_SIZE", -1)) else None
        self.ranks = DistributedRankGroup(store, f"continuo {name}", rank, size, shard_size, host)
        self._assignment = DeviceAssignment(device_index=_device_index(), local_world_size=local_world_size or size)

    def new_host(self, model: ModelDescription, state: WorkerState) -> Worker:
        own = {name: getattr(self.settings, name) for name, info in SETTINGS.items() if not info.server}
        first, *others = self.ranks.exchange(own | dict.fromkeys(_MAY_DIFFER) | {"model": model.shape})
        for name in (name for theirs in others for name in own if theirs[name] != first[name]):
            raise ValueError(f"the ranks were given different values of {name}")
        host = Worker(self.settings, model, state, self._assignment, self.ranks)
        self.ranks.exchange(None)  # so that a rank that cannot load fails them all now
        return host


class SpmdOrchestrator(InlineOrchestrator):
    def __init__(self, listener: Listener, membership: Membership, leads: bool) -> None:
        super().__init__(listener)
        self._membership, self._ranks, self._leads = membership, membership.ranks, leads
        self._lockstep: Lockstep | None = None
        self._ids = None if leads else random.Random(self._ranks.exchange(secrets.randbits(63))[0])

    def new_request_id(self) -> str:
        return self._ids.randbytes(16).hex() if self._ids else super().new_request_id()

    def start(
        self, settings: EngineSettings, model: ModelDescription, files: ModelFiles, vocabulary: Vocabulary
    ) -> int:
        check_ranks(self._membership.settings, model.shape)
        return super().start(settings, model, files, vocabulary)

    def close(self, failure: str | None = None) -> None:
        super().close()
        self._ranks.close(failure)

    def _new_worker(
        self, settings: EngineSettings, model: ModelDescription, state: WorkerState
    ) -> RankBroadcaster[Worker]:
        if not self._leads:
            self._lockstep = Lockstep(self._ranks, self.steward, settings.watchdog_timeout)
        try:
            return RankBroadcaster(self._membership.new_host(model, state), self._ranks if self._leads else None)
        except RankError as error:
            raise EngineError(str(error)) from None

    def _take_commands(self, wait: bool) -> bool:
        if not self._lockstep:
            return super()._take_commands(wait)
        # A rank that waits for the others' call must be at the next turn as soon as they are.
        closer = self._lockstep.turn(self._read_inbox(wait and not self._lockstep.is_ahead))
        if closer is not None:
            self._listener.fail(f"rank {closer} has closed its engine")
        return closer is None

    def _fail(self, reason: str, is_explained: bool) -> None:
        self._ranks.close(reason.removeprefix("the engine failed: "))
        super()._fail(reason, is_explained)


def follow_server(settings: EngineSettings) -> None:
    """What every rank but 0 does under `continuo serve`. It returns when rank 0 has drained and closed."""
    configure_logging("error")
    membership = Membership(settings)
    try:
        model, files = fetch(membership.settings)
        host = membership.new_host(model, WorkerState(files))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # torchrun passes them to every rank
            signal.signal(number, signal.SIG_IGN)
        follow(host, membership.ranks)
    except Exception as error:
        membership.ranks.close(str(error))
        if isinstance(error, RankError):
            raise EngineError(str(error)) from None
        raise


def _shared_name(group: Any) -> int:
    """The engine's one use of the trainer's own group."""
    on_gpu = "gloo" not in str(distributed.get_backend(group)) and torch.cuda.is_available()
    name = torch.tensor(secrets.randbits(62), device=f"cuda:{_device_index()}" if on_gpu else "cpu")
    distributed.broadcast(name, distributed.get_global_rank(group, 0), group)
    return int(name)


def _device_index() -> int:
    if not torch.cuda.is_available():
        return 0
    return torch.cuda.current_device() or int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
