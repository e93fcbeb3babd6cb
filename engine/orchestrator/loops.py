"""Each child's loop: receive, call the manager, send. A role imports only what it uses."""

import gc
import logging
import traceback
from pathlib import Path

from continuo.engine.orchestrator.links import Failure, Links, LoadModel, LoadTokenizer, Log, Ready, Sender


class _ForwardedLog(logging.Handler):
    def __init__(self, control: Sender) -> None:
        super().__init__()
        self._control = control

    def emit(self, record: logging.LogRecord) -> None:
        self._control.send(Log(record.name, record.levelno, self.format(record)))


def run_role(role: str, folder: Path) -> None:
    links = Links(folder)
    control = links.sender("control")
    logger = logging.getLogger("continuo")
    logger.setLevel(logging.DEBUG)  # the parent filters
    logger.addHandler(_ForwardedLog(control))
    logger.propagate = False
    gc.disable()  # until `_announce`: start-up makes many objects and next to no garbage
    try:
        {"worker": _run_worker, "detokenizer": _run_detokenizer}[role](links, control)
    except Exception as error:
        is_bad_input = type(error) is ValueError
        text = str(error) if is_bad_input else traceback.format_exc()
        control.send(Failure(role, text.encode(errors="replace").decode(), is_bad_input))
        links.close(linger_ms=1000)


def _announce(control: Sender, ready: Ready) -> None:
    gc.freeze()  # or each full collection would walk all of torch, in the middle of a step
    gc.enable()
    control.send(ready)


def _run_worker(links: Links, control: Sender) -> None:
    requests, tokens = links.receiver("requests"), links.sender("tokens")
    import torch

    from continuo.engine.worker.resources import usable_cores
    from continuo.engine.worker.startup import start_worker

    setup: LoadModel = requests.receive()
    torch.set_num_threads(setup.settings.threads or usable_cores())
    worker = start_worker(setup.settings, setup.files)
    _announce(control, Ready("worker", worker.max_model_len))
    while True:
        if not worker.has_work:
            worker.handle(requests.receive())
        while requests.has_message():
            worker.handle(requests.receive())
        if batch := worker.step():
            tokens.send(batch)


def _run_detokenizer(links: Links, control: Sender) -> None:
    tokens, text = links.receiver("tokens"), links.sender("text")
    from continuo.managers.detokenizer.manager import DetokenizerManager
    from continuo.managers.vocabulary import Vocabulary, build_tokenizer

    setup: LoadTokenizer = tokens.receive()
    detokenizer = DetokenizerManager(Vocabulary(build_tokenizer(setup.spec)))
    del setup
    _announce(control, Ready("detokenizer"))
    while True:
        text.send(detokenizer.process(tokens.receive()))
