"""Claims the server's port."""

import socket

BACKLOG = 4096


def claim_port(host: str, port: int) -> socket.socket:
    """Called before the model loads, so that a clash fails at once. Early clients wait in the backlog."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited: each token leaves at once
    return listener
