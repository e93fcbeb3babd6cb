"""Each child's loop: receive, call the manager, send. A role imports only what it uses."""

import gc
import logging
import traceback
from pathlib import Path

import zmq

from continuo.engine.orchestrator.heartbeat import Heartbeat
from continuo.engine.orchestrator.links import Connect, Failure, Links, LoadModel, LoadTokenizer, Log, Ready, Sender

_ROOM_WAIT_MS = 20  # then the worker looks for requests again, and for a new detokenizer


class _ForwardedLog(logging.Handler):
    def __init__(self, control: Sender) -> None:
        super().__init__()
        self._control = control

    def emit(self, record: logging.LogRecord) -> None:
        self._control.send(Log(record.name, record.levelno, self.format(record)))


def run_role(role: str, folder: Path, serial: int) -> None:
    links = Links(folder)
    control = links.sender("control", serial)
    logger = logging.getLogger("continuo")
    logger.setLevel(logging.DEBUG)  # the parent filters
    logger.addHandler(_ForwardedLog(control))
    logger.propagate = False
    gc.disable()  # until `_announce`: start-up makes many objects and next to no garbage
    try:
        {"worker": _run_worker, "detokenizer": _run_detokenizer}[role](links, serial, control)
    except Exception as error:
        is_bad_input = type(error) is ValueError
        texts = (str(error), "") if is_bad_input else (f"{type(error).__name__}: {error}", traceback.format_exc())
        text, trace = (own.encode(errors="replace").decode() for own in texts)
        control.send(Failure(text, trace, is_bad_input))
        links.close(linger_ms=1000)


def _announce(control: Sender, ready: Ready) -> None:
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
    gc.enable()
    control.send(ready)


def _run_worker(links: Links, serial: int, control: Sender) -> None:
    requests = links.receiver("requests", serial)
    import torch

    from continuo.engine.worker.resources import usable_cores
    from continuo.engine.worker.startup import start_worker

    setup: LoadModel = requests.receive()
    torch.set_num_threads(setup.settings.threads or usable_cores())
    worker = start_worker(setup.settings, setup.description, setup.files)
    tokens = links.sender("tokens", requests.receive().serial)
    heartbeat = Heartbeat(links.sender("control", serial), worker.progress)
    _announce(control, Ready(worker.max_model_len))
    is_held = False  # then it may still have endings to report, though it has no work
    while True:
        if not (worker.has_work or is_held):
            heartbeat.wait_for(requests)
        while requests.has_message():
            heartbeat.turns += 1
            if isinstance(message := requests.receive(), Connect):
                worker.step()  # settles any step in flight; its report is about sequences that will start anew
                tokens.socket.close(linger=0)
                tokens = links.sender("tokens", message.serial)
            else:
                worker.handle(message)
        if is_held := not tokens.has_room():
            tokens.socket.poll(_ROOM_WAIT_MS, zmq.POLLOUT)
        elif batch := worker.step():
            tokens.send(batch)
        heartbeat.turns += 1


def _run_detokenizer(links: Links, serial: int, control: Sender) -> None:
    tokens, text = links.receiver("tokens", serial), links.sender("text", serial)
    from continuo.managers.detokenizer.manager import DetokenizerManager
    from continuo.managers.vocabulary import Vocabulary, build_tokenizer

    setup: LoadTokenizer = tokens.receive()
    detokenizer = DetokenizerManager(Vocabulary(build_tokenizer(setup.spec)))
    del setup
    heartbeat = Heartbeat(links.sender("control", serial))
    _announce(control, Ready())
    while True:
        heartbeat.wait_for(text, zmq.POLLOUT)
        heartbeat.wait_for(tokens)
        text.send(detokenizer.process(tokens.receive()))
