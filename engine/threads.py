"""Runs blocking work on threads that never delay the process's exit, as those of an executor would."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Held while a thread may be the first to import transformers, torch or the Hub's client. Their imports are circular,
# so two threads that begin them at once can each see the other's modules half made.
IMPORT_LOCK = threading.RLock()


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs `work` on a daemon thread, and returns a future for its result."""
    done = Future[Result]()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name="continuo-files", daemon=True).start()
    return done


def map_on_threads(work: Callable[[Item], Result], items: Sequence[Item], num_threads: int) -> list[Result]:
    """Returns `work(item)` for each item, in order. After an error, no further item is begun."""
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}

    def take_items() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = work(item)
        finally:
            waiting.clear()

    try:
        futures = [in_background(take_items) for _ in range(min(num_threads, len(items)))]
        for future in futures:
            future.result()
    finally:
        waiting.clear()
    return [results[index] for index in range(len(items))]
