"""Opens a listening TCP socket."""

import socket

_BACKLOG = 4096
_STALLED_MS = 600_000


def claim_port(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on the port. A server calls it before it loads, so that a clash fails at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    # Accepted connections inherit these options.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token leaves at once
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a client that takes no data for this long is disconnected
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MS)
    return listener
