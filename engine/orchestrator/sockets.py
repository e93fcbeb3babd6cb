"""ZMQ PUSH/PULL sockets that carry msgspec structs: over socket files, or between machines over TCP with CURVE.

The receiving end binds and the sending end connects, so a send never blocks and never drops, even before its receiver
has started. Only a paced link has a high-water mark, and its sender takes no more work until there is room.
"""

import logging
import uuid
from pathlib import Path
from typing import Any

import msgspec
import zmq

from continuo.engine.orchestrator.folders import SOCKET_FILES, restore_folder

_STEPS_AHEAD = 32  # of a paced link's receiver, at each end and beyond the socket's own buffer


class Network(msgspec.Struct, frozen=True):
    """An engine makes one pair of keys, and every end of its TCP links must prove that it has the secret one."""

    host: str  # this machine's address
    public_key: bytes
    secret_key: bytes

    def __repr__(self) -> str:
        return f"Network({self.host})"

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's name for the check of a client's key."""
        return key == self.public_key


PARENT_ADDRESS_VARIABLE = "CONTINUO_CONTACT"


class ParentAddress(msgspec.Struct, frozen=True):
    """How a child reaches its caller. It is in the environment, since others may read a command line."""

    control: str
    text: str = ""
    network: Network | None = None


class Sender:
    def __init__(self, socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes] | None) -> None:
        self.socket, self._monitor = socket, monitor

    def send(self, message: msgspec.Struct) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def send_with_frame(self, message: msgspec.Struct, data: memoryview) -> None:
        """`data` is not copied, and must not change afterwards."""
        self.socket.send_multipart([msgspec.msgpack.encode(message), data], copy=False)

    def has_room(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) == zmq.POLLOUT)

    def was_cut(self) -> bool:
        """Whether a TCP link has broken, and so may have lost messages."""
        return bool(self._monitor and self._monitor.poll(0))

    def close(self) -> None:
        if self._monitor:
            self.socket.disable_monitor()
            self._monitor.close(linger=0)
        self.socket.close(linger=0)


class Receiver:
    def __init__(self, socket: zmq.Socket[bytes], carries: Any, path: Path | None = None) -> None:
        self._path = path
        self.socket, self.address = socket, socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._decoder = msgspec.msgpack.Decoder(carries)

    def receive(self) -> Any:
        return self._decoder.decode(self.socket.recv())

    def receive_with_frame(self) -> tuple[Any, memoryview | None]:
        message, *frames = self.socket.recv_multipart(copy=False)
        return self._decoder.decode(message.buffer), frames[0].buffer if frames else None

    def has_message(self) -> bool:
        return bool(self.socket.getsockopt(zmq.EVENTS) == zmq.POLLIN)

    def close(self) -> None:
        if self._path:
            SOCKET_FILES.forget(self._path)
        self.socket.close(linger=0)


class SocketFactory:
    """One process's ends. With a network, its receivers listen on TCP unless they are told otherwise."""

    def __init__(self, folder: Path | None, network: Network | None = None) -> None:
        self._folder, self._network = folder, network
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._sockets: list[zmq.Socket[bytes]] = []
        self._paths: list[Path] = []
        self._doorman: Any = None
        if network:
            from zmq.auth.thread import ThreadAuthenticator

            self._doorman = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
            self._doorman.start()
            self._doorman.configure_curve_callback("*", network)

    def sender(self, address: str, is_paced: bool = False, heals: bool = True) -> Sender:
        """One that does not heal stays broken, and blocks, so that its owner falls silent and is replaced."""
        socket, monitor = self._socket(zmq.PUSH, is_paced), None
        socket.setsockopt(zmq.RECONNECT_IVL, 10)
        if address.startswith("tcp:"):
            assert self._network
            socket.curve_serverkey = socket.curve_publickey = self._network.public_key
            socket.curve_secretkey, socket.reconnect_ivl = self._network.secret_key, 100 if heals else -1
            monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://monitor-{uuid.uuid4().hex}")
        socket.connect(address)
        return Sender(socket, monitor)

    def receiver(self, name: str, carries: Any, is_paced: bool = False, is_local: bool = False) -> Receiver:
        socket = self._socket(zmq.PULL, is_paced)
        if self._network and not is_local:
            host = self._network.host
            socket.curve_server, socket.curve_secretkey = True, self._network.secret_key
            socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
            return Receiver(socket, carries)
        assert self._folder
        path = self._folder / name
        restore_folder(self._folder)
        socket.bind(f"ipc://{path}")
        SOCKET_FILES.keep(path)
        self._paths.append(path)
        return Receiver(socket, carries, path)

    def close(self, linger_ms: int = 0) -> None:
        for path in self._paths:
            SOCKET_FILES.forget(path)
        if self._doorman:
            self._doorman.stop()
        self._context.destroy(linger_ms)

    def _socket(self, kind: int, is_paced: bool) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.set_hwm(_STEPS_AHEAD if is_paced else 0)
        socket.ipv6 = bool(self._network and ":" in self._network.host)
        self._sockets = [*(other for other in self._sockets if not other.closed), socket]
        return socket
