"""A child's start, and the detokenizer's loop: receive, call the manager, send. A role imports only what it uses."""

import gc
import logging
import os
import traceback
from pathlib import Path

import msgspec
import zmq

from continuo.engine.orchestrator.heartbeat import HeartbeatSender
from continuo.engine.orchestrator.sockets import PARENT_ADDRESS_VARIABLE, ParentAddress, Sender, SocketFactory
from continuo.managers.control_messages import (
    ON_CALLS,
    ON_REQUESTS,
    ON_TOKENS,
    Failure,
    Hello,
    LoadTokenizer,
    Log,
    Ready,
)


class _ForwardedLog(logging.Handler):
    """Any thread may log, so it has a link of its own."""

    def __init__(self, link: Sender) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        self._link.send(Log(record.name, record.levelno, self.format(record)))


class ParentLink:
    """A child's ends of its links."""

    def __init__(self, role: str, folder: Path | None, serial: int) -> None:
        self.contact = msgspec.json.decode(os.environ.pop(PARENT_ADDRESS_VARIABLE), type=ParentAddress)
        self.folder, self.serial, self.links = folder, serial, SocketFactory(folder, self.contact.network)
        self.control = self.new_control()
        carries = {"worker": ON_REQUESTS, "detokenizer": ON_TOKENS, "plugin": ON_CALLS}[role]
        self.inbox = self.links.receiver(f"inbox-{serial}", carries, is_paced=role == "detokenizer")

    def new_control(self) -> Sender:
        return self.links.sender(self.contact.control, heals=False)

    def announce(self, ready: Ready) -> None:
        gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
        gc.enable()
        self.control.send(ready)


def run_role(role: str, folder: Path | None, serial: int) -> None:
    line = ParentLink(role, folder, serial)
    line.control.send(Hello(line.inbox.address, os.getpid()))
    logger = logging.getLogger("continuo")
    logger.setLevel(logging.DEBUG)  # the parent filters
    logger.addHandler(_ForwardedLog(line.new_control()))
    logger.propagate = False
    gc.disable()  # until `announce`: start-up makes many objects and next to no garbage
    try:
        if folder and role != "detokenizer":
            from continuo.engine.pinning.views import keep_views_in

            keep_views_in(folder / f"files-{serial}")
        if role == "worker":
            from continuo.engine.orchestrator.worker_loop import run_worker

            run_worker(line)
        elif role == "plugin":
            from continuo.engine.orchestrator.plugin_loop import PluginLoop

            PluginLoop(line).run()
        else:
            _run_detokenizer(line)
    except Exception as error:
        is_bad_input = type(error) is ValueError
        texts = (str(error), "") if is_bad_input else (f"{type(error).__name__}: {error}", traceback.format_exc())
        text, trace = (own.encode(errors="replace").decode() for own in texts)
        line.control.send(Failure(text, trace, is_bad_input, is_secondary=type(error).__name__ == "RankError"))
        line.links.close(linger_ms=1000)


def _run_detokenizer(line: ParentLink) -> None:
    from continuo.managers.detokenizer.manager import DetokenizerManager
    from continuo.managers.vocabulary import Vocabulary, build_tokenizer

    tokens, text = line.inbox, line.links.sender(line.contact.text, is_paced=True)
    setup: LoadTokenizer = tokens.receive()
    detokenizer = DetokenizerManager(Vocabulary(build_tokenizer(setup.spec)))
    del setup
    heartbeat = HeartbeatSender(line.new_control())
    line.announce(Ready())
    while True:
        heartbeat.wait_for(text, zmq.POLLOUT)
        heartbeat.wait_for(tokens)
        text.send(detokenizer.process(tokens.receive()))
