"""Scores pairs of texts in the order given, as vLLM's `score` does. A reranker does the work."""

from collections.abc import Mapping
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.configs.model import ModelConfig
from continuo.managers.collector import OutputCollector
from continuo.managers.pooling import Reranker, finished_vectors
from continuo.managers.validation import as_list


class Scorer:
    """Holds the inputs and parameters of one `score` call: one query with each document, or two lists pair by pair."""

    def __init__(self, model_config: ModelConfig, queries: Any, documents: Any, options: Mapping[str, Any]) -> None:
        queries = _texts("queries", queries)
        documents = _texts("documents", documents)
        if len(queries) not in (1, len(documents)):
            cause = f"there are {len(queries)} queries and {len(documents)} documents"
            raise InvalidRequestError(f"{cause}: give one query, or one for each document", "queries")
        groups = [documents] if len(queries) == 1 else [[document] for document in documents]
        self._rerankers = [
            Reranker(model_config, query, group, options, cuts=False)
            for query, group in zip(queries, groups, strict=True)
        ]
        self.inputs = [text for reranker in self._rerankers for text in reranker.inputs]
        self.params = self._rerankers[0].params

    def scores(self, collector: OutputCollector) -> list[tuple[float, list[int]]]:
        """Returns each pair's score, and the token ids that the model read for it."""
        vectors = finished_vectors(collector)
        scored: list[tuple[float, list[int]]] = []
        start = 0
        for reranker in self._rerankers:
            end = start + len(reranker.inputs)
            token_ids = [result.prompt_token_ids for result in collector.results[start:end]]
            if len(token_ids) > len(reranker.documents):  # an embedding model reads the query apart
                token_ids = [token_ids[0] + document for document in token_ids[1:]]
            scored += zip(reranker.scores(vectors[start:end]), token_ids, strict=True)
            start = end
        return scored


def _texts(name: str, given: Any) -> list[Any]:
    texts = [given] if isinstance(given, str) else list(as_list(name, given, "a text or a list of texts"))
    if not texts:
        raise InvalidRequestError(f"{name} is an empty list", name)
    return texts
