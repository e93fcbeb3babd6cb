"""A plugin process's loop. Its calls take turns, a reply at a time."""

import itertools
import logging
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import msgspec
import psutil

from continuo.engine.orchestrator.heartbeat import HeartbeatSender
from continuo.engine.orchestrator.parent_link import ParentLink
from continuo.engine.orchestrator.sockets import SocketFactory
from continuo.engine.plugins.registry import build_plugin, find_category
from continuo.managers.control_messages import (
    CallDone,
    CallReply,
    GrantCredit,
    LoadPlugin,
    Ready,
    StartCall,
    TensorHandle,
    TransferDone,
    Usage,
    weight_of,
)
from continuo.managers.plugin_params import check_params
from continuo.managers.plugins import Stage

if TYPE_CHECKING:
    from continuo.engine.orchestrator.transport.transport import TensorTransport

logger = logging.getLogger(__name__)


class PluginLoop:
    def __init__(self, line: ParentLink) -> None:
        setup: LoadPlugin = line.inbox.receive()
        self._line, self._entry, category = line, setup.entry, find_category(setup.entry.category)
        self._plugin = build_plugin(
            setup.entry, Stage(setup.stage, setup.worker) if setup.stage else None, setup.pinned
        )
        self._requests, self._replies = (msgspec.msgpack.Decoder(own) for own in (category.request, category.reply))
        self._dock: TensorTransport | None = None
        if setup.stage:
            from continuo.engine.orchestrator.transport import transport

            self._dock = transport.TensorTransport(
                SocketFactory(line.folder), f"dock-{line.serial}", setup.transfer_timeout
            )
        self._calls: dict[int, Generator[None, None, CallDone]] = {}  # the next to take a turn is first
        self._room: dict[int, int] = {}  # for each call's replies
        self._compute_s, self._step_began, self._ticks = 0.0, 0.0, itertools.count(1)

    def run(self) -> None:
        line = self._line
        heartbeat = HeartbeatSender(line.new_control(), self._progress, self._usage)
        line.announce(Ready())
        while True:
            if self._next_call() is None:
                heartbeat.wait_for(line.inbox)
            while line.inbox.has_message():
                if isinstance(message := line.inbox.receive(), StartCall):
                    self._calls = {message.transfer_id: self._call(message)} | self._calls  # for a quick first reply
                    self._room[message.transfer_id] = message.room
                elif not isinstance(message, GrantCredit):
                    self._timed(self._release, message.transfer_id)
                elif message.transfer_id in self._calls:
                    self._room[message.transfer_id] += message.room
            if (transfer_id := self._next_call()) is not None:
                self._timed(self._take_turn, transfer_id)
            heartbeat.turn()

    def _next_call(self) -> int | None:
        return next((transfer_id for transfer_id in self._calls if self._room[transfer_id] > 0), None)

    def _timed(self, work: Any, transfer_id: int) -> None:
        self._step_began = time.monotonic()
        work(transfer_id)
        self._compute_s, self._step_began = self._compute_s + time.monotonic() - self._step_began, 0.0

    def _take_turn(self, transfer_id: int) -> None:
        call = self._calls.pop(transfer_id)
        try:
            next(call)
            self._calls[transfer_id] = call
            return
        except StopIteration as end:
            self._line.control.send(end.value)
        except Exception as error:
            is_refusal = isinstance(error, ValueError) and not isinstance(error, msgspec.MsgspecError)
            if not is_refusal:
                logger.exception("%s failed a call", self._entry.name)
            text = (str(error) if is_refusal else f"{type(error).__name__}: {error}").encode(errors="replace").decode()
            self._line.control.send(
                CallDone(transfer_id, text or "it was refused", "request" if is_refusal else "plugin")
            )
        del self._room[transfer_id]

    def _release(self, transfer_id: int) -> None:
        if self._dock:
            self._dock.withdraw(transfer_id)
        if call := self._calls.pop(transfer_id, None):
            del self._room[transfer_id]
            try:
                call.close()
            except Exception:
                logger.exception("%s failed while a call was cancelled", self._entry.name)

    def _call(self, run: StartCall) -> Generator[None, None, CallDone]:
        arguments, send = [self._requests.decode(run.request)], self._line.control.send
        if dock := self._dock:
            from continuo.engine.orchestrator.transport.parcels import fetch_parcel, offer_parcel

            tensors: dict[str, Any] = {}
            if parcel := run.parcel:
                tensors, outcome = fetch_parcel(dock, parcel.dock, parcel.transfer_id, parcel.layouts)
                send(TransferDone(run.transfer_id, outcome.error, transfer_s=outcome.seconds, size=outcome.size))
                if outcome.error:
                    return CallDone(run.transfer_id, outcome.error, "parcel")
            arguments.append(tensors)
        check_params(self._plugin, arguments[0])
        replies = iter(self._plugin.run(*arguments))
        try:
            for count in itertools.count():
                reply = msgspec.msgpack.encode(next(replies))
                self._replies.decode(reply)  # here, so that one of the wrong type is this plugin's error
                if count >= run.skip:
                    send(CallReply(run.transfer_id, reply))
                    self._room[run.transfer_id] -= weight_of(reply)
                yield
        except StopIteration as end:
            if dock and end.value:
                return CallDone(
                    run.transfer_id,
                    parcel=TensorHandle(dock.address, run.transfer_id, offer_parcel(dock, run.transfer_id, end.value)),
                )
        finally:
            getattr(replies, "close", lambda: None)()
        return CallDone(run.transfer_id)

    def _progress(self) -> int:
        """Nothing shows from inside a plugin's step, so one counts as progress until it is overdue."""
        began = self._step_began
        return next(self._ticks) if began and time.monotonic() - began < self._entry.step_timeout else 0

    def _usage(self) -> Usage:
        busy = time.monotonic() - began if (began := self._step_began) else 0
        return Usage(
            self._compute_s + busy, psutil.Process().memory_info().rss, self._dock.slots_in_use if self._dock else 0
        )
