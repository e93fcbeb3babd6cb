"""Sends and receives rows of tensors. A thread does the copying, so it overlaps the process's own work.

A sender offers named sets of rows under a transfer id. A receiver that has room for some of them fetches those, a few
chunks at a time: through the sender's shared memory on the same host, and otherwise in ZMQ frames, with checksums.
"""

import contextlib
import logging
import socket
import threading
import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import torch
import zmq

from continuo.engine.orchestrator.sockets import Sender, SocketFactory
from continuo.engine.orchestrator.transport.messages import ChunkReply, ChunkRequest, SlotFreed
from continuo.engine.orchestrator.transport.shm_ring import SLOT_BYTES, ShmRing, ShmRingReader, Slot, host_id
from continuo.engine.tensor_chunks import Piece, chunk_size, find_mismatch, read_chunk, split_into_chunks, write_chunk
from continuo.engine.tensor_rows import Outcome, TensorRows, Wanted, rows_of_whole_tensors
from continuo.managers.plugin_messages import TensorLayouts

logger = logging.getLogger(__name__)

_CHUNKS_AHEAD = 2  # so that one is filled while another is read
_TICK_MS = 200


@dataclass(slots=True)
class _Peer:
    sender: Sender
    used_at: float = 0.0
    ring: ShmRingReader | None = None
    can_open_ring: bool = True  # until a try has failed


@dataclass(slots=True)
class _Fetch:
    source: str
    wanted: Mapping[bytes, Wanted]
    chunks: list[list[Piece]]
    done: Future[Outcome] = field(default_factory=Future)
    num_requested: int = 0
    awaited: set[int] = field(default_factory=set)
    began_at: float = field(default_factory=time.monotonic)
    progressed_at: float = field(default_factory=time.monotonic)


class TensorTransport:
    """One process's end of all its transfers. Callers keep transfer ids unique. Safe from any thread."""

    def __init__(self, sockets: SocketFactory, name: str, timeout_s: float) -> None:
        """Starts the copying thread, which takes `sockets` over."""
        self._sockets = sockets
        self._timeout_s = timeout_s
        self._inbox = sockets.receiver(name, ChunkRequest | ChunkReply | SlotFreed)
        self.address = self._inbox.address
        self._offers: dict[int, Mapping[bytes, TensorRows] | None] = {}
        self._fetches: dict[int, _Fetch] = {}
        self._unanswered: list[ChunkRequest] = []  # these wait for their rows, or for a slot
        self._peers: dict[str, _Peer] = {}
        self._ring: ShmRing | None = None
        self._lock = threading.Lock()
        self._is_closing = False
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="continuo-transport", daemon=True)
        self._thread.start()

    @property
    def slots_in_use(self) -> int:
        ring = self._ring
        return len(ring.taken) if ring else 0

    def offer(self, transfer_id: int, rows: Mapping[bytes, TensorRows] | None) -> None:
        """Lets others fetch `rows`, which must not change until `withdraw`. With None, fetches wait for the rows."""
        with self._lock:
            self._offers[transfer_id] = rows
        self._wake()

    def fetch(self, transfer_id: int, source: str, wanted: Mapping[bytes, Wanted]) -> Future[Outcome]:
        """Starts copying rows from the transport at `source`. After an error, the rows may hold anything."""
        fetch = _Fetch(source, wanted, split_into_chunks(wanted, SLOT_BYTES))
        with self._lock:
            self._fetches[transfer_id] = fetch
        self._wake()
        return fetch.done

    def offer_tensors(self, transfer_id: int, tensors: Mapping[str, torch.Tensor]) -> TensorLayouts:
        """Offers copies of whole tensors, and returns their layouts. The copies are on the host, to free the device."""
        copies = {
            name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
        self.offer(transfer_id, rows_of_whole_tensors(copies))
        return {name: (str(copy.dtype).removeprefix("torch."), tuple(copy.shape)) for name, copy in copies.items()}

    def fetch_tensors(
        self, transfer_id: int, source: str, layouts: TensorLayouts
    ) -> tuple[dict[str, torch.Tensor], Outcome]:
        """Fetches what `offer_tensors` offered, and waits for it."""
        tensors = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (dtype, shape) in layouts.items()}
        wanted = {name: Wanted(rows) for name, rows in rows_of_whole_tensors(tensors).items()}
        return tensors, self.fetch(transfer_id, source, wanted).result()

    def withdraw(self, transfer_id: int) -> None:
        """Ends an offer or a fetch. Once it returns, none of its rows is touched again."""
        with self._lock:
            self._offers.pop(transfer_id, None)
            self._end_fetch(transfer_id, "it was withdrawn")
            if ring := self._ring:
                ring.taken = {slot: owner for slot, owner in ring.taken.items() if owner != transfer_id}
        self._wake()

    def close(self) -> None:
        self._is_closing = True
        self._wake()
        self._thread.join()
        for resource in (self._sockets, self._wakeup_reader, self._wakeup_writer, self._ring):
            if resource:
                resource.close()

    def _wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._wakeup_writer.send(b"\0", socket.MSG_DONTWAIT)

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._inbox.socket, zmq.POLLIN)
        poller.register(self._wakeup_reader.fileno(), zmq.POLLIN)
        while not self._is_closing:
            readable = dict(poller.poll(_TICK_MS if self._peers else None))
            if self._wakeup_reader.fileno() in readable:
                self._wakeup_reader.recv(4096)
            with self._lock:
                try:
                    self._step()
                except Exception as error:  # such as a lack of memory; the receivers will compute the rows themselves
                    logger.exception("a transfer failed")
                    self._unanswered = []
                    for transfer_id in list(self._fetches):
                        self._end_fetch(transfer_id, repr(error))

    def _step(self) -> None:
        if self._inbox.has_message():
            match self._inbox.receive_with_frame():
                case ChunkRequest() as request, _:
                    self._unanswered.append(request)
                case ChunkReply() as reply, frame:
                    self._receive_chunk(reply, frame)
                case SlotFreed(slot), _ if self._ring:
                    self._ring.taken.pop(slot, None)
        self._unanswered = [request for request in self._unanswered if not self._answer(request)]
        for transfer_id, fetch in list(self._fetches.items()):
            self._advance_fetch(transfer_id, fetch)
        self._drop_idle_peers()

    def _answer(self, request: ChunkRequest) -> bool:
        """Sends the chunk, or why there is none. Returns False if the request must wait."""
        offered = self._offers.get(request.transfer_id, {})
        if offered is None:
            return False
        sender = self._peer(request.reply_to).sender
        if error := find_mismatch(request.pieces, offered):
            sender.send(ChunkReply(request.transfer_id, request.chunk, error))
            return True
        size = chunk_size(request.pieces)
        if request.host and request.host == host_id() and size <= SLOT_BYTES:
            self._ring = self._ring or ShmRing()
            slot = self._ring.take(request.transfer_id)
            if slot is None:
                return False
            read_chunk(request.pieces, offered, self._ring.slots[slot.place])
            sender.send(ChunkReply(request.transfer_id, request.chunk, slot=slot))
        else:
            data = np.empty(size, np.uint8)
            read_chunk(request.pieces, offered, data)
            reply = ChunkReply(request.transfer_id, request.chunk, checksum=zlib.crc32(data.data))
            sender.send_with_frame(reply, data.data)
        return True

    def _advance_fetch(self, transfer_id: int, fetch: _Fetch) -> None:
        while len(fetch.awaited) < _CHUNKS_AHEAD and fetch.num_requested < len(fetch.chunks):
            self._request_chunk(transfer_id, fetch, fetch.num_requested)
            fetch.num_requested += 1
        if not fetch.awaited:
            self._end_fetch(transfer_id, None)
        elif time.monotonic() - fetch.progressed_at > self._timeout_s:
            self._end_fetch(transfer_id, f"nothing came for {self._timeout_s:g} s (--transfer-timeout)")

    def _request_chunk(self, transfer_id: int, fetch: _Fetch, chunk: int) -> None:
        peer = self._peer(fetch.source)
        host = host_id() if peer.can_open_ring else ""
        peer.sender.send(ChunkRequest(transfer_id, chunk, fetch.chunks[chunk], self.address, host))
        fetch.awaited.add(chunk)

    def _receive_chunk(self, reply: ChunkReply, frame: memoryview | None) -> None:
        fetch = self._fetches.get(reply.transfer_id)
        if not fetch or reply.chunk not in fetch.awaited:
            return  # its slot is freed when the sender withdraws
        fetch.awaited.remove(reply.chunk)
        if reply.error:
            self._end_fetch(reply.transfer_id, reply.error)
        elif reply.slot:
            self._copy_from_slot(fetch, reply, reply.slot)
        elif frame and len(frame) == chunk_size(fetch.chunks[reply.chunk]) and zlib.crc32(frame) == reply.checksum:
            write_chunk(fetch.chunks[reply.chunk], fetch.wanted, np.frombuffer(frame, np.uint8))
        else:
            self._end_fetch(reply.transfer_id, "a chunk has the wrong length or checksum")
        fetch.progressed_at = time.monotonic()

    def _copy_from_slot(self, fetch: _Fetch, reply: ChunkReply, slot: Slot) -> None:
        peer = self._peer(fetch.source)
        try:
            if not peer.ring or peer.ring.id != slot.ring_id:
                peer.ring = ShmRingReader(slot)
        except (OSError, ValueError):  # ask for it again, in a frame
            peer.can_open_ring = False
            self._request_chunk(reply.transfer_id, fetch, reply.chunk)
        else:
            write_chunk(fetch.chunks[reply.chunk], fetch.wanted, peer.ring.slots[slot.place])
            if not peer.ring.still_holds(slot):
                self._end_fetch(reply.transfer_id, "a slot was taken back before it was read")
        peer.sender.send(SlotFreed(slot))

    def _end_fetch(self, transfer_id: int, error: str | None) -> None:
        if fetch := self._fetches.pop(transfer_id, None):
            size = 0 if error else sum(map(chunk_size, fetch.chunks))
            fetch.done.set_result(Outcome(error, size, time.monotonic() - fetch.began_at))

    def _peer(self, address: str) -> _Peer:
        if address not in self._peers:
            self._peers[address] = _Peer(self._sockets.sender(address))
        self._peers[address].used_at = time.monotonic()
        return self._peers[address]

    def _drop_idle_peers(self) -> None:
        """Forgets peers that have been idle for long. A dead peer's ring lives as long as this process maps it."""
        for address, peer in list(self._peers.items()):
            if time.monotonic() - peer.used_at > 1.5 * self._timeout_s:
                self._peers.pop(address).sender.close()
        if self._ring and not (self._peers or self._ring.taken):
            self._ring.close()
            self._ring = None
