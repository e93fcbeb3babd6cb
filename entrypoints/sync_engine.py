"""The blocking API. It needs no event loop and no signal handler, so it works from any thread."""

import os
from collections.abc import Sequence
from typing import Any, Self, Unpack

from continuo.entrypoints.arguments import (
    ChatOptions,
    Messages,
    Prompt,
    Running,
    Tags,
    conversation_list,
    prompt_list,
    single_prompt,
)
from continuo.entrypoints.base_engine import BaseEngine
from continuo.entrypoints.sync_session import Session
from continuo.entrypoints.sync_stream import Stream
from continuo.managers.classification import Classifier, ClassifyOptions
from continuo.managers.messages import WeightVersion
from continuo.managers.outputs import Classification, Embedding, Ranking, Result
from continuo.managers.pooling import Embedder, EmbedOptions, Reranker, RerankOptions
from continuo.managers.sampling_params import Params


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
        use_tqdm: bool = True,
        **options: Unpack[EmbedOptions],
    ) -> list[Embedding]:
        """Returns a vector for each text or list of token ids, in order."""
        embedder = Embedder(self.client.model_config, prompt_list(prompts), options)
        stream = Stream(self, embedder.inputs, embedder.params)
        stream._results(use_tqdm)
        return embedder.embeddings(stream._handle.collector)

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        use_tqdm: bool = True,
        **options: Unpack[RerankOptions],
    ) -> list[Ranking]:
        """Scores each document against the query, and returns them best first."""
        reranker = Reranker(self.client.model_config, query, documents, options)
        stream = Stream(self, reranker.inputs, reranker.params)
        stream._results(use_tqdm)
        return reranker.rankings(stream._handle.collector)

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        **options: Unpack[ClassifyOptions],
    ) -> list[Classification]:
        """Returns the probability of each label for each text, list of token ids, or pair of texts."""
        classifier = Classifier(self.client.model_config, prompt_list(prompts), options)
        stream = Stream(self, classifier.inputs, classifier.params)
        stream._results(use_tqdm)
        return classifier.classifications(stream._handle.collector)

    def session(self, session_id: str | None = None, *, timeout: float | None = None) -> Session:
        """Opens a session, or with an id gives another handle to an open one."""
        return Session(self, session_id, timeout)

    def update_weights(
        self, named_tensors: Any, *, running: Running = "drain", weight_version: WeightVersion | None = None
    ) -> WeightVersion:
        """Replaces some or all weights, whole or not at all, from pairs of Hugging Face name and tensor."""
        return self.client.admin.update_from_tensors(named_tensors, running, weight_version)

    def update_weights_from_disk(
        self, path: str | os.PathLike[str], *, running: Running = "drain", weight_version: WeightVersion | None = None
    ) -> WeightVersion:
        """Replaces all weights with a checkpoint's. The engine keeps a copy, so the folder is then free."""
        return self.client.admin.update_from_disk(path, running, weight_version)

    def sleep(self, tags: Tags = None, *, running: Running = "drain") -> None:
        """Gives back the memory of the weights, of the KV cache, or by default of both."""
        self.client.admin.set_awake(tags, False, running)

    def wake(self, tags: Tags = None) -> None:
        """Takes back the memory that `sleep` gave up. Requests are refused until weights and cache are both awake."""
        self.client.admin.set_awake(tags, True)

    def flush_cache(self) -> None:
        """Empties the prefix cache."""
        self.client.admin.flush_cache()

    def tokenize(self, prompt: str | Messages, *, lora: str | None = None, **options: Unpack[ChatOptions]) -> list[int]:
        """Returns the token ids that a text or a conversation would have as a prompt, with the adapter `lora`."""
        return self.client.tokenizer.tokenize(single_prompt(prompt, options), model=lora)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Returns the text of token ids, with special tokens."""
        return self.client.tokenizer.detokenize(token_ids)

    def abort(self, request_id: str | None = None) -> None:
        """Stops one call, or with no id every call. A stopped call returns what it has so far."""
        self.client.abort(request_id)

    def close(self) -> None:
        """Frees the model and stops the child processes. Calls in progress raise `EngineError`."""
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
