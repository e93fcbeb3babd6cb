"""A process's one door for tensors. A thread does the copying, so it overlaps the process's own work.

A sender offers a shipment, which is named sets of rows. A receiver that has room for some of them fetches those, a few
chunks at a time: through the sender's ring on the same host, and otherwise in ZMQ frames, with checksums.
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
from typing import NamedTuple

import numpy as np
import zmq

from continuo.engine.orchestrator.sockets import Sender, SocketFactory
from continuo.engine.orchestrator.transport.messages import (
    ChunkReply,
    ChunkRequest,
    Freed,
    Piece,
    Wanted,
    chunks_of,
    mismatch,
    spans,
)
from continuo.engine.orchestrator.transport.shm_ring import SLOT_BYTES, ShmRing, ShmRingReader, host_id
from continuo.engine.orchestrator.transport.tensor_rows import Bytes, TensorRows

logger = logging.getLogger(__name__)

_CHUNKS_AHEAD = 2  # so that one is filled while another is read
_TICK_MS = 200


class Outcome(NamedTuple):
    error: str | None
    size: int
    seconds: float


@dataclass(slots=True)
class _Peer:
    link: Sender
    used_at: float = 0.0
    ring: ShmRingReader | None = None
    has_open_ring: bool = True  # until it turns out that it cannot be opened from here


@dataclass(slots=True)
class _Fetch:
    source: str
    wanted: Mapping[bytes, Wanted]
    chunks: list[list[Piece]]
    done: Future[Outcome] = field(default_factory=Future)
    num_asked: int = 0
    awaited: set[int] = field(default_factory=set)
    began: float = field(default_factory=time.monotonic)
    moved_at: float = field(default_factory=time.monotonic)


class TensorTransport:
    """Shipments have numbers, which the caller keeps unique. The methods are safe from any thread."""

    def __init__(self, links: SocketFactory, name: str, timeout_s: float) -> None:
        """It takes `links` for its own."""
        self._links, self._timeout_s = links, timeout_s
        self._inbox = links.receiver(name, ChunkRequest | ChunkReply | Freed)
        self.address = self._inbox.address
        self._offers: dict[int, Mapping[bytes, TensorRows] | None] = {}  # None is a promise
        self._fetches: dict[int, _Fetch] = {}
        self._pulls: list[ChunkRequest] = []  # that wait for their offer, or for a slot
        self._peers: dict[str, _Peer] = {}
        self._ring: ShmRing | None = None
        self._lock, self._is_closing = threading.Lock(), False
        self._bell, self._bell_push = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="continuo-dock", daemon=True)
        self._thread.start()

    @property
    def slots_in_use(self) -> int:
        return len(ring.taken) if (ring := self._ring) else 0

    def offer(self, transfer_id: int, cargo: Mapping[bytes, TensorRows] | None) -> None:
        """With no cargo it is a promise, for which a fetch waits. The rows must not change until `withdraw`."""
        with self._lock:
            self._offers[transfer_id] = cargo
        self._ring_bell()

    def fetch(self, transfer_id: int, source: str, wanted: Mapping[bytes, Wanted]) -> Future[Outcome]:
        """After an error, the rows may hold anything."""
        with self._lock:
            fetch = self._fetches[transfer_id] = _Fetch(source, wanted, chunks_of(wanted))
        self._ring_bell()
        return fetch.done

    def withdraw(self, transfer_id: int) -> None:
        """Ends an offer or a fetch. Once it returns, none of its rows is touched again."""
        with self._lock:
            self._offers.pop(transfer_id, None)
            self._end(transfer_id, "it was withdrawn")
            if ring := self._ring:
                ring.taken = {slot: owner for slot, owner in ring.taken.items() if owner != transfer_id}
        self._ring_bell()

    def close(self) -> None:
        self._is_closing = True
        self._ring_bell()
        self._thread.join()
        for own in (self._links, self._bell, self._bell_push, self._ring):
            if own:
                own.close()

    def _ring_bell(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._bell_push.send(b"\0", socket.MSG_DONTWAIT)

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._inbox.socket, self._bell.fileno()):
            poller.register(source, zmq.POLLIN)
        while not self._is_closing:
            if self._bell.fileno() in dict(poller.poll(_TICK_MS if self._peers else None)):
                self._bell.recv(4096)
            with self._lock:
                try:
                    self._turn()
                except Exception as error:  # such as a lack of memory; the receivers will compute the rows themselves
                    logger.exception("a transfer failed")
                    self._pulls = []
                    for transfer_id in list(self._fetches):
                        self._end(transfer_id, repr(error))

    def _turn(self) -> None:
        if self._inbox.has_message():
            match self._inbox.receive_with_frame():
                case ChunkRequest() as pull, _:
                    self._pulls.append(pull)
                case ChunkReply() as filled, frame:
                    self._take_in(filled, frame)
                case Freed(slot), _ if self._ring:
                    self._ring.taken.pop(slot, None)
        self._pulls = [pull for pull in self._pulls if not self._fill(pull)]
        for transfer_id, fetch in list(self._fetches.items()):
            self._ask_for_more(transfer_id, fetch)
        self._drop_idle_peers()

    def _fill(self, pull: ChunkRequest) -> bool:
        """Returns whether it has been answered."""
        if (cargo := self._offers.get(pull.transfer_id, {})) is None:
            return False
        link, size, slot = self._peer(pull.reply_to).link, sum(piece.size for piece in pull.pieces), None
        if error := next(filter(None, (mismatch(piece, cargo) for piece in pull.pieces)), None):
            link.send(ChunkReply(pull.transfer_id, pull.chunk, error))
            return True
        if pull.host and pull.host == host_id() and size <= SLOT_BYTES:
            self._ring = self._ring or ShmRing()
            if (slot := self._ring.take(pull.transfer_id)) is None:
                return False
        data = self._ring.slots[slot.place] if slot and self._ring else np.empty(size, np.uint8)
        for piece, span in spans(pull.pieces):
            cargo[piece.name].read(piece.part, piece.first, piece.count, data[span])
        if slot:
            link.send(ChunkReply(pull.transfer_id, pull.chunk, slot=slot))
        else:
            link.send_with_frame(ChunkReply(pull.transfer_id, pull.chunk, checksum=zlib.crc32(data.data)), data.data)
        return True

    def _ask_for_more(self, transfer_id: int, fetch: _Fetch) -> None:
        while len(fetch.awaited) < _CHUNKS_AHEAD and fetch.num_asked < len(fetch.chunks):
            self._ask(transfer_id, fetch, fetch.num_asked)
            fetch.num_asked += 1
        if not fetch.awaited:
            self._end(transfer_id, None)
        elif time.monotonic() - fetch.moved_at > self._timeout_s:
            self._end(transfer_id, f"nothing came for {self._timeout_s:g} s (--transfer-timeout)")

    def _ask(self, transfer_id: int, fetch: _Fetch, chunk: int) -> None:
        peer = self._peer(fetch.source)
        peer.link.send(
            ChunkRequest(transfer_id, chunk, fetch.chunks[chunk], self.address, host_id() * peer.has_open_ring)
        )
        fetch.awaited.add(chunk)

    def _take_in(self, filled: ChunkReply, frame: memoryview | None) -> None:
        if not (fetch := self._fetches.get(filled.transfer_id)) or filled.chunk not in fetch.awaited:
            return  # its slot is freed when the sender withdraws
        peer, pieces, error = self._peer(fetch.source), fetch.chunks[filled.chunk], filled.error
        if slot := filled.slot:
            try:
                peer.ring = ring = peer.ring if peer.ring and peer.ring.id == slot.ring_id else ShmRingReader(slot)
            except (OSError, ValueError):
                peer.has_open_ring = False
                self._ask(filled.transfer_id, fetch, filled.chunk)
                return peer.link.send(Freed(slot))
            _unpack(fetch, pieces, ring.slots[slot.place])
            error = None if ring.still_holds(slot) else "a slot was taken back before it was read"
            peer.link.send(Freed(slot))
        elif not error:
            if (
                frame is None
                or len(frame) != sum(piece.size for piece in pieces)
                or zlib.crc32(frame) != filled.checksum
            ):
                error = "a chunk has the wrong length or checksum"
            else:
                _unpack(fetch, pieces, np.frombuffer(frame, np.uint8))
        fetch.awaited.remove(filled.chunk)
        fetch.moved_at = time.monotonic()
        if error:
            self._end(filled.transfer_id, error)

    def _end(self, transfer_id: int, error: str | None) -> None:
        if fetch := self._fetches.pop(transfer_id, None):
            size = 0 if error else sum(piece.size for pieces in fetch.chunks for piece in pieces)
            fetch.done.set_result(Outcome(error, size, time.monotonic() - fetch.began))

    def _peer(self, address: str) -> _Peer:
        peer = self._peers[address] = self._peers.get(address) or _Peer(self._links.sender(address))
        peer.used_at = time.monotonic()
        return peer

    def _drop_idle_peers(self) -> None:
        """They may be dead, and then only this mapping keeps their ring."""
        for address, peer in list(self._peers.items()):
            if time.monotonic() - peer.used_at > 1.5 * self._timeout_s:
                self._peers.pop(address).link.close()
        if self._ring and not (self._peers or self._ring.taken):
            self._ring.close()
            self._ring = None


def _unpack(fetch: _Fetch, pieces: list[Piece], data: Bytes) -> None:
    for piece, span in spans(pieces):
        fetch.wanted[piece.name].into.write(piece.part, piece.first, piece.count, data[span])
