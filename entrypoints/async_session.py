"""The asyncio API's sessions."""

import asyncio
from typing import Self, Unpack

from continuo.entrypoints.arguments import ChatOptions, Messages, Prompt, single_prompt
from continuo.entrypoints.async_stream import AsyncStream
from continuo.entrypoints.base_session import BaseSession
from continuo.entrypoints.threads import run_in_new_thread
from continuo.managers.outputs import Result
from continuo.managers.sampling_params import Params


class AsyncSession(BaseSession):
    """`Session`, with `await`."""

    async def generate(
        self, prompt: Prompt | Messages | None = None, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> Result:
        """Runs one turn, as `Session.generate` does."""
        (result,) = await self.stream(prompt, sampling_params, **options)._results(use_tqdm=False)
        return result

    def stream(
        self, prompt: Prompt | Messages | None = None, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> AsyncStream:
        """Runs one turn as a stream, as `Session.stream` does. Read it with `async for`."""
        return AsyncStream(self._engine, [single_prompt(prompt, options)], sampling_params, self.id)

    async def cancel(self) -> Result | None:
        """Stops the latest turn and returns its output, as `Session.cancel` does."""
        await asyncio.sleep(0)  # a turn's task may have been made, and not yet have run
        return await run_in_new_thread(self._sessions.cancel(self.id))

    async def end(self) -> None:
        """Closes the session, as `Session.end` does."""
        self._end()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self._end()
