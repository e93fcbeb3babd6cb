"""The detokenizer process's loop: receive tokens, call the manager, send text."""

import zmq

from continuo.engine.orchestrator.parent_link import ParentLink
from continuo.managers.control_messages import LoadTokenizer, Ready
from continuo.managers.detokenizer.manager import DetokenizerManager
from continuo.managers.vocabulary import Vocabulary, build_tokenizer


def run_detokenizer(link: ParentLink) -> None:
    text_sender = link.sockets.sender(link.parent.text, is_paced=True)
    setup: LoadTokenizer = link.inbox.receive()
    detokenizer = DetokenizerManager(Vocabulary(build_tokenizer(setup.spec)))
    del setup  # it holds the whole serialised tokenizer
    heartbeat = link.start_heartbeat()
    link.announce_ready(Ready())
    while True:
        heartbeat.wait_for(text_sender, zmq.POLLOUT)
        heartbeat.wait_for(link.inbox)
        text_sender.send(detokenizer.process(link.inbox.receive()))
