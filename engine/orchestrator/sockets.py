"""ZMQ PUSH/PULL sockets that carry msgspec structs: over socket files, or between machines over TCP with CURVE.

The receiving end binds and the sending end connects, so a send never blocks and never drops, even before its receiver
has started. Only a paced link has a high-water mark, and its sender takes no more work until there is room.
"""

import contextlib
import logging
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import zmq

PARENT_ADDRESS_VARIABLE = "CONTINUO_PARENT_ADDRESS"

_LONGEST_FOLDER = 80  # a socket's whole path must fit in 104 bytes on macOS, and 108 on Linux
_STEPS_AHEAD = 32  # of a paced link's receiver, at each end and beyond the socket's own buffer


class Network(msgspec.Struct, frozen=True):
    """The address and keys of TCP links. An engine has one pair of keys, and both ends must hold the secret one."""

    host: str  # this machine's address
    public_key: bytes
    secret_key: bytes

    def __repr__(self) -> str:
        return f"Network({self.host})"

    def callback(self, domain: str, key: bytes) -> bool:
        """Checks a client's key. pyzmq chose the name."""
        return key == self.public_key


class ParentAddress(msgspec.Struct, frozen=True):
    """How a child reaches its parent. It is in the environment, since others may read a command line."""

    control: str
    text: str = ""
    network: Network | None = None


class Sender:
    """Encodes structs and sends them on a PUSH socket."""

    def __init__(self, socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes] | None) -> None:
        self.socket = socket
        self._monitor = monitor

    def send(self, message: msgspec.Struct) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def send_with_frame(self, message: msgspec.Struct, data: memoryview) -> None:
        """Sends a message and raw bytes. `data` is not copied, and must not change afterwards."""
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
    """Receives structs on a PULL socket, and decodes them."""

    def __init__(self, socket: zmq.Socket[bytes], carries: Any, path: Path | None = None) -> None:
        self._path = path
        self.socket = socket
        self.address = socket.getsockopt_string(zmq.LAST_ENDPOINT)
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
            _SOCKET_FILES.forget(self._path)
        self.socket.close(linger=0)


class SocketFactory:
    """Makes one thread's sockets. With a network, its receivers listen on TCP unless they are local."""

    def __init__(self, folder: Path | None, network: Network | None = None) -> None:
        self._folder = folder
        self._network = network
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        self._sockets: list[zmq.Socket[bytes]] = []  # so that none is collected while it still has messages to send
        self._authenticator: Any = None
        if network:
            from zmq.auth.thread import ThreadAuthenticator

            self._authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
            self._authenticator.start()
            self._authenticator.configure_curve_callback("*", network)

    def sender(self, address: str, is_paced: bool = False, reconnect: bool = True) -> Sender:
        """Connects a PUSH socket.

        With `reconnect=False`, a broken TCP link stops the heartbeats, and the watchdog restarts the process.
        """
        with self._new_socket(zmq.PUSH, is_paced) as socket:
            monitor = None
            socket.reconnect_ivl = 10
            if address.startswith("tcp:"):
                assert self._network
                socket.curve_serverkey = socket.curve_publickey = self._network.public_key
                socket.curve_secretkey = self._network.secret_key
                socket.reconnect_ivl = 100 if reconnect else -1
                monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://monitor-{uuid.uuid4().hex}")
            socket.connect(address)
            return Sender(socket, monitor)

    def receiver(self, name: str, carries: Any, is_paced: bool = False, is_local: bool = False) -> Receiver:
        """Binds a PULL socket, which decodes messages of the type `carries`."""
        with self._new_socket(zmq.PULL, is_paced) as socket:
            if self._network and not is_local:
                host = self._network.host
                socket.curve_server = True
                socket.curve_secretkey = self._network.secret_key
                socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
                return Receiver(socket, carries)
            assert self._folder
            path = self._folder / name
            restore_folder(self._folder)
            socket.bind(f"ipc://{path}")
            _SOCKET_FILES.keep(path, self)
            return Receiver(socket, carries, path)

    def close(self, linger_ms: int = 0) -> None:
        _SOCKET_FILES.forget_all_of(self)
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy(linger_ms)

    @contextlib.contextmanager
    def _new_socket(self, kind: int, is_paced: bool) -> Iterator[zmq.Socket[bytes]]:
        """Yields a socket, and closes it only if setting it up fails."""
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        try:
            socket.set_hwm(_STEPS_AHEAD if is_paced else 0)
            socket.ipv6 = bool(self._network and ":" in self._network.host)
            yield socket
        except BaseException:
            socket.close(linger=0)
            raise
        self._sockets = [*(other for other in self._sockets if not other.closed), socket]


def private_folder() -> Path:
    """Makes a folder for socket files that only this user can open."""
    usual = tempfile.gettempdir()
    fits = usual.isascii() and len(usual) + len("/continuo-12345678") <= _LONGEST_FOLDER
    parent = Path(usual if fits else "/tmp")
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="continuo-", dir=parent))


def restore_folder(folder: Path) -> None:
    """Makes a private folder again, if a cleaner of temporary files has removed it."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} now belongs to another user")


class _SocketFiles:
    """This process's socket files, each held open so that it can get its name back after a cleaner has removed it.

    The name becomes a link to the descriptor, which Linux lets a peer connect through. Binding again would have to
    happen on the socket's thread, which may be loading a model.
    """

    def __init__(self) -> None:
        self._held: dict[Path, tuple[int, SocketFactory]] = {}  # each file's descriptor and maker
        self._lock = threading.Lock()

    def keep(self, path: Path, maker: SocketFactory) -> None:
        if hasattr(os, "O_PATH"):
            with self._lock:
                self._held[path] = os.open(path, os.O_PATH), maker

    def forget(self, path: Path) -> None:
        with self._lock:
            if held := self._held.pop(path, None):
                os.close(held[0])

    def forget_all_of(self, factory: SocketFactory) -> None:
        for path, (_, maker) in self._held.copy().items():
            if maker is factory:
                self.forget(path)

    def restore(self) -> None:
        with self._lock:
            # One listing a folder, since every system call takes the GIL from the thread that serves.
            for folder in {path.parent for path in self._held}:
                with contextlib.suppress(OSError):
                    self._restore_in(folder)

    def _restore_in(self, folder: Path) -> None:
        names = set()
        with contextlib.suppress(FileNotFoundError):
            names = {path.name for path in folder.iterdir()}
        for path, (descriptor, _) in self._held.items():
            if path.parent == folder and path.name not in names:
                restore_folder(folder)
                path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")


_SOCKET_FILES = _SocketFiles()
os.register_at_fork(after_in_child=_SOCKET_FILES.__init__)  # type: ignore[misc]  # its lock may be held


def restore_socket_files() -> None:
    """Gives this process's removed socket files their names back. Call it a few times a second, from any thread."""
    _SOCKET_FILES.restore()
