"""A worker process's loop: receive, step, send."""

import logging
import time
from typing import TYPE_CHECKING

import psutil
import torch
import zmq

from continuo.engine.orchestrator.heartbeat import HeartbeatSender
from continuo.engine.orchestrator.leading import RankBroadcaster, follow
from continuo.engine.orchestrator.parent_link import ParentLink
from continuo.engine.orchestrator.ranks import DistributedRankGroup, join_meeting, open_meeting
from continuo.engine.orchestrator.sockets import Sender, SocketFactory
from continuo.engine.orchestrator.transport.transport import TensorTransport
from continuo.engine.worker.connector import KVConnector
from continuo.engine.worker.platforms.resources import compute_threads
from continuo.engine.worker.rank_group import SINGLE_RANK
from continuo.engine.worker.worker import Worker
from continuo.managers.control_messages import Connect, LinkLost, LoadModel, Ready, Rendezvous, TransferDone, Usage
from continuo.managers.messages import TokenBatch

if TYPE_CHECKING:
    from continuo.engine.worker.encoder_connector import EncoderConnector

_ROOM_WAIT_MS = 20  # then the worker looks for requests again, and for a new detokenizer
_STALL_WAIT_MS = 1  # after a step that had nothing to compute, as while a transfer runs


def run_worker(line: ParentLink) -> None:
    setup: LoadModel = line.inbox.receive()
    settings = setup.settings
    torch.set_num_threads(compute_threads(settings, setup.assignment))
    dock = TensorTransport(
        SocketFactory(line.folder, line.contact.network), f"dock-{line.serial}", settings.transfer_timeout
    )
    if setup.stage == "encode":
        from continuo.engine.worker.encode_worker import EncodeWorker
        from continuo.engine.worker.encoder_connector import EncoderConnector

        encoder = EncodeWorker(settings, setup.state, setup.assignment)
        leader = RankBroadcaster[KVConnector | EncoderConnector](
            EncoderConnector(encoder, dock, line.control.send), None
        )
        return _Loop(line, leader, dock, encoder.platform.ops.device).run(Ready(dock=dock.address), has_tokens=False)
    ranks = _meet(line, setup)
    if setup.rank:
        logging.getLogger("continuo").setLevel(logging.ERROR)  # rank 0 says the same

    def report(moved: TransferDone) -> None:
        if not setup.rank:
            line.control.send(moved)

    host = Worker(settings, setup.description, setup.state, setup.assignment, ranks or SINGLE_RANK)
    porter, ready = (
        KVConnector(host, dock, ranks or SINGLE_RANK, report),
        Ready(host.max_model_len, host.num_blocks, dock.address),
    )
    loop = _Loop(line, RankBroadcaster(porter, ranks), dock, host.device)
    if not (ranks and setup.rank):
        return loop.run(ready, has_tokens=True)
    line.announce(ready)
    follow(porter, ranks, loop.heartbeat.turn)


def _meet(line: ParentLink, setup: LoadModel) -> DistributedRankGroup | None:
    if (size := setup.settings.tensor_parallel_size or 1) == 1:
        return None
    host = line.contact.network.host if line.contact.network else None
    if setup.rank:
        store = join_meeting(line.inbox.receive().place)
    else:
        store, place = open_meeting(f"{line.folder}/ranks-{line.serial}", host)
        line.control.send(Rendezvous(place))
    return DistributedRankGroup(store, "continuo", setup.rank, size, size, host or "127.0.0.1")


class _Loop:
    def __init__(
        self,
        line: ParentLink,
        worker: "RankBroadcaster[KVConnector | EncoderConnector]",
        dock: TensorTransport,
        device: torch.device,
    ) -> None:
        self._line, self._worker, self._dock, self._device = line, worker, dock, device
        self._tokens: Sender | None = None
        self._tokens_address = ""
        self._clock = (0.0, 0.0)  # the seconds of computing so far, and when any step in progress began
        self._process = psutil.Process()
        self.heartbeat = HeartbeatSender(line.new_control(), worker.host.progress, self._usage)

    def run(self, ready: Ready, has_tokens: bool) -> None:
        line, worker, is_held = self._line, self._worker, False
        line.announce(ready)
        while True:
            if not (worker.host.has_work or is_held):  # one that is held may still have endings to report
                self.heartbeat.wait_for(line.inbox, idle=self._idle)
            while line.inbox.has_message():
                self.heartbeat.turn()
                if isinstance(message := line.inbox.receive(), Connect):
                    self._connect(message.address)
                elif verdict := worker.handle(message):
                    line.control.send(verdict)
            if is_held := has_tokens and not (self._tokens and self._tokens.has_room()):
                self._idle()
                link, event = (self._tokens, zmq.POLLOUT) if self._tokens else (line.inbox, zmq.POLLIN)
                link.socket.poll(_ROOM_WAIT_MS, event)
            elif (batch := self._step()) and self._tokens:
                self._tokens.send(batch)
                self._check_link()
            self.heartbeat.turn()

    def _step(self) -> TokenBatch | None:
        (total, _), progress = self._clock, self._worker.host.progress()
        self._clock = total, (began := time.monotonic())
        batch = self._worker.step()
        has_computed = progress != self._worker.host.progress() or bool(batch and batch.token_ids)
        self._clock = total + (time.monotonic() - began) * has_computed, 0.0
        if not (batch or has_computed):
            self._line.inbox.socket.poll(_STALL_WAIT_MS)
        return batch

    def _connect(self, address: str) -> None:
        self._worker.step()  # settles any step in flight; its report is about sequences that will start anew
        if self._tokens:
            self._tokens.close()
        self._tokens, self._tokens_address = self._line.links.sender(address, is_paced=True), address

    def _idle(self) -> None:
        self._worker.idle()
        self._check_link()

    def _check_link(self) -> None:
        if self._tokens and self._tokens.was_cut():
            self._line.control.send(LinkLost(self._tokens_address))
            self._tokens.close()
            self._tokens = None

    def _usage(self) -> Usage:
        (total, began), on_gpu = self._clock, self._device.type == "cuda"
        memory = torch.cuda.memory_reserved(self._device) if on_gpu else self._process.memory_info().rss
        return Usage(total + (time.monotonic() - began if began else 0), memory, self._dock.slots_in_use)
