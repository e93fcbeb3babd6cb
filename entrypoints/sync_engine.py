"""The blocking API. It needs no event loop and no signal handler, so it works from any thread."""

import threading
from collections.abc import Sequence
from typing import Any, Self, Unpack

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


class Stream(BaseStream):
    """An iterator of `Delta`s."""

    def __init__(self, engine: BaseEngine, prompts: Sequence[Any], params: Params | Sequence[Params]) -> None:
        super().__init__(engine, prompts, params)
        self._arrived = threading.Event()
        self._call.mailbox.wake = self._arrived.set
        self._call.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if not self._unread:
            self._unread += self._next_deltas()
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def _next_deltas(self) -> list[Delta]:
        """Empty only at the end."""
        try:
            while not (deltas := self._call.poll()) and not self._call.finished:
                self._arrived.wait()
                self._arrived.clear()
        except BaseException:  # Ctrl-C, or the failure of one of the call's sequences
            self.abort()
            raise
        return deltas

    def _results(self, use_tqdm: bool) -> list[Result]:
        try:
            with Progress(self._call.collector, use_tqdm) as progress:
                while self._next_deltas():
                    progress.update()
        finally:
            self.abort()
        return self._call.collector.results


class Engine(BaseEngine):
    """Serves one model. Calls from several threads are batched together."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """Completes one prompt or many, as text or token ids. Returns a result for each, in order."""
        return Stream(self, prompt_list(prompts), sampling_params)._results(use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params | Sequence[Params] = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answers one conversation or many. Returns a result for each, in order."""
        conversations = conversation_list(messages, options)
        return Stream(self, conversations, sampling_params)._results(use_tqdm)

    def stream(
        self,
        prompt: Prompt | Messages,
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Yields one prompt's or one conversation's output as it is made."""
        prompt = single_prompt(prompt, options)
        return Stream(self, [prompt], sampling_params)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Embedding]:
        """A vector for each text or list of token ids, in order."""
        embedder = Embedder(self._client.shape, dimensions)
        stream = Stream(self, list(map(PoolingInput, prompt_list(prompts))), pooling_params(options))
        stream._results(use_tqdm)
        return embedder.embeddings(stream._call.collector)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Ranking]:
        """The documents, best first."""
        reranker = Reranker(self._client.shape, query, documents, top_n)
        stream = Stream(self, reranker.inputs, pooling_params(options))
        stream._results(use_tqdm)
        return reranker.rankings(stream._call.collector)

    def tokenize(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The token ids that a text or a conversation would have as a prompt."""
        return self._client.tokenizer.tokenize(single_prompt(prompt, options))

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Their text, with special tokens."""
        return self._client.tokenizer.detokenize(token_ids)

    def abort(self, request_id: str | None = None) -> None:
        """Ends one call's work, or with no id every call's. They return what they have so far."""
        self._client.abort(request_id)

    def close(self) -> None:
        """Frees the model and stops the child processes. Calls in progress raise `EngineError`."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
