"""The ZMQ links between the processes, and the control messages that only orchestrators exchange.

    caller --requests--> worker --tokens--> detokenizer --text--> caller
    worker, detokenizer --control--> caller

The receiving end binds and the sending end connects. A send never blocks and never drops, even before its
receiver has started: only the tokens and text links have a high-water mark, and their senders take no more work
until there is room. So a caller that lags holds the worker back, and nothing piles up between them. A link's
name ends in the serial number of the child that it belongs to, so a replaced child's messages reach nobody.
"""

from pathlib import Path
from typing import Any, Literal

import msgspec
import zmq

from continuo.configs.model import ModelDescription, TokenizerSpec
from continuo.configs.settings import Settings
from continuo.engine.orders import Order, Seat, Verdict, WorkerState
from continuo.managers.messages import Abort, Submit, TextBatch, TokenBatch


class LoadModel(msgspec.Struct, tag=True):
    settings: Settings
    description: ModelDescription
    state: WorkerState
    seat: Seat = Seat()
    rank: int = 0
    meeting: str = ""  # the file through which the ranks find one another


class LoadTokenizer(msgspec.Struct, tag=True):
    spec: TokenizerSpec | None


class Connect(msgspec.Struct, tag=True):
    """Gives the worker a detokenizer. Every sequence that it had before has been aborted."""

    serial: int


class Beat(msgspec.Struct, tag=True):
    pass


class Ready(msgspec.Struct, tag=True):
    max_model_len: int = 0


class Log(msgspec.Struct, tag=True):
    """A child's log line. It is written by the caller's process, whose handlers the user controls."""

    logger: str
    level: int
    text: str


class Failure(msgspec.Struct, tag=True):
    text: str
    traceback: str
    is_bad_input: bool  # the user's to mend, such as a missing weight
    is_echo: bool = False  # of another rank's failure


Link = Literal["requests", "tokens", "text", "control"]
_CARRIES: dict[Link, Any] = {
    "requests": LoadModel | Connect | Submit | Abort | Order,
    "tokens": LoadTokenizer | TokenBatch,
    "text": TextBatch,
    "control": Ready | Beat | Log | Failure | Verdict,
}
_STEPS_AHEAD = 32  # of the receiver, at each end and beyond the socket's own buffer


class Sender:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.socket = socket

    def send(self, message: msgspec.Struct) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def has_room(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) == zmq.POLLOUT)


class Receiver:
    def __init__(self, socket: zmq.Socket[bytes], carries: Any) -> None:
        self.socket = socket
        self._decoder = msgspec.msgpack.Decoder(carries)

    def receive(self) -> Any:
        return self._decoder.decode(self.socket.recv())

    def has_message(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) == zmq.POLLIN)


class Links:
    """One process's ends of the links, whose socket files are in `folder`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._context = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []

    def sender(self, link: Link, serial: int) -> Sender:
        socket = self._socket(zmq.PUSH, link)
        socket.setsockopt(zmq.RECONNECT_IVL, 10)
        socket.connect(f"ipc://{self._folder}/{link}-{serial}")
        return Sender(socket)

    def receiver(self, link: Link, serial: int) -> Receiver:
        socket = self._socket(zmq.PULL, link)
        socket.bind(f"ipc://{self._folder}/{link}-{serial}")
        return Receiver(socket, _CARRIES[link])

    def close(self, linger_ms: int = 0) -> None:
        self._context.destroy(linger_ms)

    def _socket(self, kind: int, link: Link) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.set_hwm(_STEPS_AHEAD if link in ("tokens", "text") else 0)
        self._sockets = [*(other for other in self._sockets if not other.closed), socket]
        return socket
