"""The asyncio API's streams."""

import asyncio
import contextlib
from typing import Self

from continuo.engine.client.request_handle import RequestHandle
from continuo.entrypoints.base_engine import BaseStream
from continuo.entrypoints.progress import Progress
from continuo.managers.outputs import Delta, Result

_QUICK_LOGPROBS = 2000


class AsyncStream(BaseStream):
    """An async iterator of `Delta`s. Its request is checked and submitted when it is first awaited."""

    _arrived: asyncio.Event | None = None

    @property
    def handle(self) -> RequestHandle:
        """The request behind the stream, for the server's protocols."""
        return self._call

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unread:
            self._unread += await self.next_deltas()
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    async def start(self) -> asyncio.Event:
        if self._arrived is None:
            loop, arrived = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(arrived.set)

            self._call.mailbox.wake = wake
            try:
                await asyncio.to_thread(self._call.start)  # tokenising a long text would stall the loop
            except BaseException:
                self.abort()
                raise
            self._arrived = arrived
        return self._arrived

    async def next_deltas(self) -> list[Delta]:
        """Empty only at the end."""
        arrived = await self.start()
        try:
            while not (deltas := await self._poll()) and not self._call.finished:
                await arrived.wait()
                arrived.clear()
            if self._call.has_exports(deltas):
                await asyncio.to_thread(self._call.export, deltas)
        except BaseException:  # cancellation, or the failure of one of the call's sequences
            self.abort()
            raise
        return deltas

    _start = start
    _next_deltas = next_deltas

    async def _poll(self) -> list[Delta]:
        if self._call.collector.logprobs_to_come < _QUICK_LOGPROBS:
            return self._call.poll()
        return await asyncio.to_thread(self._call.poll)  # a long prompt's come at once, and would stall the loop

    async def _results(self, use_tqdm: bool) -> list[Result]:
        await self.start()
        with Progress(self._call.collector, use_tqdm) as progress:
            while await self.next_deltas():
                progress.update()
        return self._call.collector.results
