"""Runs a call that may block for long, without taking a thread from asyncio's default pool."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


async def run_in_new_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Runs `work` on a new thread. In the small default pool it could hold up the very requests that it waits for."""
    pool = ThreadPoolExecutor(1, "continuo-control")
    try:
        return await asyncio.wrap_future(pool.submit(work, *arguments))
    finally:
        pool.shutdown(wait=False)
