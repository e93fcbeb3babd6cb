"""Claims the server's port, and room for its connections."""

import socket

BACKLOG = 4096
_STALLED_MS = 600_000


def claim_port(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a clash fails at once."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: each token leaves at once
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # a client that takes no data for this long gives up its place
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALLED_MS)
    return listener
