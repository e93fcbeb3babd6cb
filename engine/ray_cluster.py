"""Joins a Ray cluster. It never starts one, and never looks for one."""

import logging
import os
import threading
from typing import Any

from continuo.configs.errors import BadInputError

_joining = threading.Lock()


def joined_ray(address: str | None) -> Any:
    """Returns the `ray` module, after joining the cluster at `address` unless this process is on one already."""
    try:
        import ray
    except ImportError:
        raise BadInputError("Ray is not installed; it comes with the `ray` extra") from None
    with _joining:
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS")
            if not address:
                raise BadInputError("this process is on no Ray cluster: call ray.init() first, or give --ray-address")
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            try:
                ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
            except Exception as error:  # it raises many types
                raise BadInputError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray
