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
        control.send(Failure(text, trace, is_bad_input, is_echo=type(error).__name__ == "RankError"))
        links.close(linger_ms=1000)


def _announce(control: Sender, ready: Ready) -> None:
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
    gc.enable()
    control.send(ready)


def _run_worker(links: Links, serial: int, control: Sender) -> None:
    requests = links.receiver("requests", serial)
    import torch

    from continuo.engine.orchestrator.leading import Leader, follow
    from continuo.engine.orchestrator.ranks import Ranks
    from continuo.engine.worker.host import WorkerHost
    from continuo.engine.worker.peers import ALONE
    from continuo.engine.worker.resources import compute_threads

    setup: LoadModel = requests.receive()
    torch.set_num_threads(compute_threads(setup.settings, setup.seat))
    size = setup.settings.tensor_parallel_size or 1
    ranks = Ranks.meeting_at(setup.meeting, setup.rank, size) if size > 1 else None
    if setup.rank:
        logging.getLogger("continuo").setLevel(logging.ERROR)  # rank 0 says the same
    host = WorkerHost(setup.settings, setup.description, setup.state, setup.seat, ranks or ALONE)
    heartbeat = Heartbeat(links.sender("control", serial), host.progress)
    _announce(control, Ready(host.max_model_len))
    if ranks and setup.rank:
        return follow(host, ranks, heartbeat.turn)
    worker, tokens = Leader(host, ranks), links.sender("tokens", requests.receive().serial)
    is_held = False  # then it may still have endings to report, though it has no work
    while True:
        if not (host.has_work or is_held):
            heartbeat.wait_for(requests, idle=worker.idle)
        while requests.has_message():
            heartbeat.turn()
            if isinstance(message := requests.receive(), Connect):
                worker.step()  # settles any step in flight; its report is about sequences that will start anew
                tokens.socket.close(linger=0)
                tokens = links.sender("tokens", message.serial)
            elif verdict := worker.handle(message):
                control.send(verdict)
        if is_held := not tokens.has_room():
            worker.idle()
            tokens.socket.poll(_ROOM_WAIT_MS, zmq.POLLOUT)
        elif batch := worker.step():
            tokens.send(batch)
        heartbeat.turn()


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
