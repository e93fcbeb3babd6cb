"""The asyncio API: `Engine`, with `await`."""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Self, Unpack

from continuo.entrypoints.arguments import (
    ChatOptions,
    Messages,
    PoolingOptions,
    Prompt,
    conversation_list,
    pooling_params,
    prompt_list,
    single_prompt,
)
from continuo.entrypoints.base_engine import BaseEngine, BaseStream
from continuo.entrypoints.progress import Progress
from continuo.managers.outputs import Delta, Embedding, Ranking, Result
from continuo.managers.pooling import Embedder, PoolingInput, Reranker
from continuo.managers.sampling_params import Params

_QUICK_LOGPROBS = 2000


class AsyncStream(BaseStream):
    """An async iterator of `Delta`s. Its request is checked and submitted when it is first awaited."""

    _arrived: asyncio.Event | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if not self._unread:
            self._unread += await self._next_deltas()
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    async def _start(self) -> asyncio.Event:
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

    async def _next_deltas(self) -> list[Delta]:
        """Empty only at the end."""
        arrived = await self._start()
        try:
            while not (deltas := await self._poll()) and not self._call.finished:
                await arrived.wait()
                arrived.clear()
        except BaseException:  # cancellation, or the failure of one of the call's sequences
            self.abort()
            raise
        return deltas

    async def _poll(self) -> list[Delta]:
        if self._call.collector.logprobs_to_come < _QUICK_LOGPROBS:
            return self._call.poll()
        return await asyncio.to_thread(self._call.poll)  # a long prompt's come at once, and would stall the loop

    async def _results(self, use_tqdm: bool) -> list[Result]:
        await self._start()
        with Progress(self._call.collector, use_tqdm) as progress:
            while await self._next_deltas():
                progress.update()
        return self._call.collector.results


class AsyncEngine(BaseEngine):
    """Serves one model to coroutines. Building it blocks until the model is loaded. Cancelling a call aborts it."""

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """See `Engine.generate`."""
        return await AsyncStream(self, prompt_list(prompts), sampling_params)._results(use_tqdm)

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """See `Engine.chat`."""
        conversations = conversation_list(messages, options)
        return await AsyncStream(self, conversations, sampling_params)._results(use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncStream:
        """See `Engine.stream`; read it with `async for`."""
        prompt = single_prompt(prompt, options)
        return AsyncStream(self, [prompt], sampling_params)

    async def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Embedding]:
        """See `Engine.embed`."""
        embedder = Embedder(self._client.shape, dimensions)
        stream = AsyncStream(self, list(map(PoolingInput, prompt_list(prompts))), pooling_params(options))
        await stream._results(use_tqdm)
        return embedder.embeddings(stream._call.collector)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Ranking]:
        """See `Engine.rerank`."""
        reranker = Reranker(self._client.shape, query, documents, top_n)
        stream = AsyncStream(self, reranker.inputs, pooling_params(options))
        await stream._results(use_tqdm)
        return reranker.rankings(stream._call.collector)

    async def tokenize(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """See `Engine.tokenize`."""
        return await asyncio.to_thread(self._client.tokenizer.tokenize, single_prompt(prompt, options))

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        """See `Engine.detokenize`."""
        return await asyncio.to_thread(self._client.tokenizer.detokenize, token_ids)

    async def abort(self, request_id: str | None = None) -> None:
        """See `Engine.abort`."""
        self._client.abort(request_id)

    async def close(self) -> None:
        """See `Engine.close`."""
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
