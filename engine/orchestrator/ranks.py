"""The links between a worker's ranks, on torch.distributed: gloo for messages, and gloo or NCCL for tensors.

The groups are the engine's own and are registered nowhere, so they never mix with a trainer's collectives, and
dropping them tells the other ranks at once.
"""

import contextlib
import datetime
import functools
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, distributed

from continuo.engine.models.parallel import TensorParallel
from continuo.engine.net import claim_port

_TIMEOUT = datetime.timedelta(minutes=30)  # ranks may load at very different speeds
_FIRST_FRAME = 256  # bytes: a length, and most messages whole
_dist: Any = distributed  # its back ends have no type stubs


class RankError(RuntimeError):
    """Another rank has failed or gone."""


class DistributedRankGroup:
    """`Peers` for the worker. Each run of `shard_size` ranks holds one copy of the model."""

    def __init__(
        self, store: Any, name: str, rank: int, size: int, shard_size: int, host: str | None = "127.0.0.1"
    ) -> None:
        """With no `host`, gloo picks the address that other machines can reach."""
        self._store, self.rank, self.size, self._shard_size = _dist.PrefixStore(name, store), rank, size, shard_size
        self._groups = {"messages": self._gloo("messages", rank, size, host)}
        self._shard_name = f"shards {rank // shard_size}"
        if shard_size > 1:
            self._groups["cpu"] = self._gloo(self._shard_name, rank % shard_size, shard_size, host)

    @functools.cached_property
    def shards(self) -> TensorParallel:
        return TensorParallel(self.rank % self._shard_size, self._shard_size, self._all_gather)

    def exchange(self, value: Any, kind: Any = Any) -> list[Any]:
        data = msgspec.msgpack.encode(value)
        frame = bytearray((len(data).to_bytes(8, "little") + data[: _FIRST_FRAME - 8]).ljust(_FIRST_FRAME))
        frames = torch.empty(self.size, _FIRST_FRAME, dtype=torch.uint8)
        self._run("messages", "_allgather_base", frames.view(-1), torch.frombuffer(frame, dtype=torch.uint8))
        values = []
        for rank, own in enumerate(frames.numpy()):
            length = int.from_bytes(own[:8], "little")
            whole = own[8 : 8 + length]
            if length > len(whole):
                whole = np.frombuffer(bytearray(data if rank == self.rank else length), np.uint8)
                self._run("messages", "broadcast", torch.from_numpy(whole), rank)
            values.append(msgspec.msgpack.decode(whole.data, type=kind))
        return values

    def close(self, failure: str | None = None) -> None:
        if failure:
            with contextlib.suppress(RuntimeError):  # the store has gone with the rank that held it
                self._store.compare_set("failure", "", f"rank {self.rank}: {failure}".encode(errors="replace"))
        groups, self._groups = self._groups, {}
        if "cuda" in groups:
            groups["cuda"].abort()

    def _all_gather(self, x: Tensor) -> Tensor:
        if x.is_cuda and self._groups and "cuda" not in self._groups:
            store = _dist.PrefixStore(f"nccl {self._shard_name}", self._store)
            self._groups["cuda"] = _dist.ProcessGroupNCCL(store, self.shards.rank, self._shard_size)
        out = x.new_empty(self._shard_size, *x.shape)
        self._run(x.device.type, "_allgather_base", out.view(-1), x.contiguous().view(-1))
        return out

    def _run(self, group: str, collective: str, *arguments: Any) -> None:
        try:
            getattr(self._groups[group], collective)(*arguments).wait()  # on a GPU, only the stream waits
        except RuntimeError as error:
            cause = f"another rank has gone: {error}"
            with contextlib.suppress(RuntimeError):
                cause = self._store.get("failure").decode() if self._store.check(["failure"]) else cause
            raise RankError(cause) from None

    def _gloo(self, name: str, rank: int, size: int, host: str | None) -> Any:
        store, gloo = _dist.PrefixStore(name, self._store), _dist.ProcessGroupGloo
        if host is None:
            return gloo(store, rank, size, _TIMEOUT)
        options = gloo._Options()
        options._devices, options._timeout, options._threads = [gloo.create_device(hostname=host)], _TIMEOUT, 1
        return gloo(store, rank, size, options)


def open_meeting(path: str, host: str | None) -> tuple[Any, str]:
    """Rank 0's store, and how the others find it: a file on one machine, or else a port."""
    if not host:
        return join_meeting(path), path
    listener = claim_port(host, 0)  # or torch would listen on every address
    port = listener.getsockname()[1]
    store = _dist.TCPStore(host, port, None, True, _TIMEOUT, False, master_listen_fd=listener.detach(), use_libuv=False)
    return store, f"{host}:{port}"


def join_meeting(place: str) -> Any:
    host, _, port = place.rpartition(":")
    return _dist.FileStore(place, -1) if place.startswith("/") else _dist.TCPStore(host, int(port), timeout=_TIMEOUT)
