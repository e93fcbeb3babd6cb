"""The links between a worker's ranks, on torch.distributed: gloo for messages, and gloo or NCCL for tensors.

The process groups are registered nowhere, so they never mix with a trainer's collectives, and dropping them
tells the other ranks at once. Rank 0 receives the messages and decides when to step. It broadcasts both.
"""

import contextlib
import datetime
import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from continuo.engine.models.parallel import TensorParallel
from continuo.engine.net import claim_port
from continuo.engine.worker.worker import Worker
from continuo.managers.control_messages import Work

_TIMEOUT = datetime.timedelta(minutes=30)  # ranks may load at very different speeds
_LENGTH_BYTES = 8
_FRAME_BYTES = 256  # holds a length and most values whole, so that one collective is enough
_dist: Any = distributed  # its back ends have no type stubs

_STEP = "step"
_STOP = "stop"
_COMMAND = Work | str | None  # what rank 0 broadcasts; None is a keep-alive


class RankError(RuntimeError):
    """Another rank has failed or gone."""


class DistributedRankGroup:
    """A `RankGroup` of several processes. Each run of `tp_size` ranks holds one copy of the model."""

    def __init__(
        self, store: Any, name: str, rank: int, size: int, tp_size: int, host: str | None = "127.0.0.1"
    ) -> None:
        """Connects to the other ranks. With no `host`, gloo picks an address that other machines can reach."""
        self.rank = rank
        self.size = size
        self._store = _dist.PrefixStore(name, store)
        self._tp_size = tp_size
        self._tp_name = f"shards {rank // tp_size}"
        self._groups = {"messages": self._new_gloo_group("messages", rank, size, host)}
        if tp_size > 1:
            self._groups["cpu"] = self._new_gloo_group(self._tp_name, rank % tp_size, tp_size, host)

    @functools.cached_property
    def tensor_parallel(self) -> TensorParallel:
        return TensorParallel(self.rank % self._tp_size, self._tp_size, self._all_gather)

    def all_gather_object(self, value: Any, kind: Any = Any) -> list[Any]:
        """Returns every rank's value, sent as msgpack and decoded as `kind`."""
        data = msgspec.msgpack.encode(value)
        head = len(data).to_bytes(_LENGTH_BYTES, "little") + data[: _FRAME_BYTES - _LENGTH_BYTES]
        sent = torch.frombuffer(bytearray(head.ljust(_FRAME_BYTES)), dtype=torch.uint8)
        frames = torch.empty(self.size, _FRAME_BYTES, dtype=torch.uint8)
        self._run("messages", "_allgather_base", frames.view(-1), sent)
        values = []
        for rank, frame in enumerate(frames.numpy()):
            length = int.from_bytes(frame[:_LENGTH_BYTES], "little")
            encoded = frame[_LENGTH_BYTES : _LENGTH_BYTES + length]
            if length > len(encoded):
                encoded = np.frombuffer(bytearray(data if rank == self.rank else length), np.uint8)
                self._run("messages", "broadcast", torch.from_numpy(encoded), rank)
            values.append(msgspec.msgpack.decode(encoded.data, type=kind))
        return values

    def close(self, failure: str | None = None) -> None:
        """Leaves the group. The other ranks' next collective raises a `RankError`, with the first `failure` given."""
        if failure:
            with contextlib.suppress(RuntimeError):  # the store has gone with the rank that held it
                self._store.compare_set("failure", "", f"rank {self.rank}: {failure}".encode(errors="replace"))
        groups = self._groups
        self._groups = {}
        if "cuda" in groups:
            groups["cuda"].abort()

    def _all_gather(self, shard: Tensor) -> Tensor:
        if shard.is_cuda and self._groups and "cuda" not in self._groups:
            store = _dist.PrefixStore(f"nccl {self._tp_name}", self._store)
            self._groups["cuda"] = _dist.ProcessGroupNCCL(store, self.tensor_parallel.rank, self._tp_size)
        gathered = shard.new_empty(self._tp_size, *shard.shape)
        self._run(shard.device.type, "_allgather_base", gathered.view(-1), shard.contiguous().view(-1))
        return gathered

    def _run(self, group: str, collective: str, *arguments: Any) -> None:
        try:
            getattr(self._groups[group], collective)(*arguments).wait()  # on a GPU, only the stream waits
        except RuntimeError as error:
            cause = f"another rank has gone: {error}"
            with contextlib.suppress(RuntimeError):
                if self._store.check(["failure"]):
                    cause = self._store.get("failure").decode()
            raise RankError(cause) from None

    def _new_gloo_group(self, name: str, rank: int, size: int, host: str | None) -> Any:
        store = _dist.PrefixStore(name, self._store)
        if host is None:
            return _dist.ProcessGroupGloo(store, rank, size, _TIMEOUT)
        options = _dist.ProcessGroupGloo._Options()
        options._devices = [_dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = _TIMEOUT
        options._threads = 1
        return _dist.ProcessGroupGloo(store, rank, size, options)


class RankBroadcaster:
    """Tells the ranks in `follow` what rank 0 is about to do with its worker. With no group, it does nothing."""

    def __init__(self, ranks: DistributedRankGroup | None) -> None:
        self._ranks = ranks

    def send_message(self, command: Work | str | None) -> None:
        if self._ranks:
            self._ranks.all_gather_object(command, _COMMAND)

    def send_step(self) -> None:
        self.send_message(_STEP)

    def send_keepalive(self) -> None:
        """Keeps the other ranks from timing out, and notices one that has gone. Call it often while idle."""
        self.send_message(None)

    def send_stop(self) -> None:
        self.send_message(_STOP)


def follow(worker: Worker, ranks: DistributedRankGroup, on_command: Callable[[], object] = lambda: None) -> None:
    """Repeats on `worker` whatever rank 0 broadcasts, until it says to stop."""
    while (command := ranks.all_gather_object(None, _COMMAND)[0]) != _STOP:
        on_command()
        if command == _STEP:
            worker.step()
        elif command is not None:
            worker.handle(command)


def open_rendezvous(path: str, host: str | None) -> tuple[Any, str]:
    """Returns rank 0's store, and where the others find it: a file on one machine, or else a port on `host`."""
    if not host:
        return join_rendezvous(path), path
    listener = claim_port(host, 0)  # or torch would listen on every address
    port = listener.getsockname()[1]
    store = _dist.TCPStore(host, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach(), use_libuv=False)
    return store, f"{host}:{port}"


def join_rendezvous(place: str) -> Any:
    """Returns the store that `open_rendezvous` made at `place`."""
    if place.startswith("/"):
        return _dist.FileStore(place, -1)
    host, _, port = place.rpartition(":")
    return _dist.TCPStore(host, int(port), timeout=_TIMEOUT)
