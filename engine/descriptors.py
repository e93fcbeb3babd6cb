"""The process's limit on open file descriptors, and the share of it that a server's clients may take."""

import contextlib
import resource

_MAX_RESERVED = 4096
_UNLIMITED = 1 << 30  # gRPC takes its share as a C int


def raise_descriptor_limit() -> None:
    """Raises the soft limit to the hard one. The usual 1,024 are too few for connections, or for a model's shards."""
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def connection_budget() -> int:
    """Returns how many connections clients may hold open, over all protocols.

    Half of the limit, up to 4,096 descriptors, is kept for pinned files, links to children and restarts.
    """
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY or limit > _UNLIMITED:
        limit = _UNLIMITED
    return limit - min(limit // 2, _MAX_RESERVED)
