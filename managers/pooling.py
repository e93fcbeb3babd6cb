"""Embedding and reranking: checks a call's options, and turns the worker's vectors into its results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from continuo.configs.errors import EngineError, InvalidRequestError, unknown_name
from continuo.configs.model import ModelConfig
from continuo.configs.pooling import Pooling, Side
from continuo.managers.chat.conversation import plain_data
from continuo.managers.chat.options import Timestamp
from continuo.managers.collector import OutputCollector
from continuo.managers.outputs import Embedding, Ranking
from continuo.managers.validation import Fields, as_list

PARAM_NAMES = ("truncate_prompt_tokens", "priority", "cache_salt", "lora")
Vector = NDArray[np.float32]
_Vector64 = NDArray[np.float64]

# Cohere's and NVIDIA's names for sentence-transformers' tasks.
_INPUT_TYPES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "search_document": "document",
    "passage": "document",
    "classification": None,
    "clustering": None,
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
}
_SIMILARITIES: dict[str, Callable[[_Vector64, _Vector64], Any]] = {
    "cosine": lambda a, b: (_unit(a) * _unit(b)).sum(),
    "dot": lambda a, b: (a * b).sum(),
    "euclidean": lambda a, b: -_length(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class PoolingOptions(TypedDict, total=False):
    """The keywords that `embed`, `rerank` and `classify` share."""

    truncate_prompt_tokens: int | None
    truncation_side: Side | None
    add_special_tokens: bool | None
    prompt_name: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    priority: int | None
    cache_salt: str | None
    lora: str | None


class EmbedOptions(PoolingOptions, total=False):
    dimensions: int | None
    normalize: bool | None
    input_type: Literal["query", "document"] | None


class RerankOptions(PoolingOptions, total=False):
    top_n: int | None
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None
    instruction: str | None
    use_activation: bool | None


class InputOptions(NamedTuple):
    """How to read an input. None leaves a choice to the checkpoint."""

    task: str | None = None  # "query" or "document"
    prompt_name: str | None = None
    instruction: str | None = None
    template_variables: Mapping[str, Any] | None = None
    add_special_tokens: bool | None = None
    truncation_side: Side | None = None
    text_limits: tuple[int, ...] = ()  # tokens for each text, where 0 is no limit
    now: Timestamp | None = None  # the request's time, for a template. The tokenizer manager sets it


class PoolingInput(NamedTuple):
    first: Any  # text, or token ids that have not been checked yet
    second: str | None = None  # for a model that scores pairs
    options: InputOptions = InputOptions()


def pooling_of(model_config: ModelConfig, use: str) -> Pooling:
    """Returns how the model pools, or refuses the call if it generates text instead."""
    if model_config.pooling is None:
        raise InvalidRequestError(f"this model generates text; start it with --runner pooling for {use}", "model")
    return model_config.pooling


class Embedder:
    """Holds the inputs and parameters of one `embed` call, and finishes its vectors."""

    def __init__(self, model_config: ModelConfig, prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
        pooling = pooling_of(model_config, "embeddings")
        self._pooling = pooling
        if pooling.labels:
            call = "rerank" if pooling.scores_pairs else "classify"
            raise InvalidRequestError(f"this model gives scores and no embeddings: use {call}", "model")
        fields = given_options(options, EmbedOptions.__optional_keys__)
        pooled_width = model_config.hidden_size * len(pooling.methods)
        width = pooling.projections[-1].outputs if pooling.projections else pooled_width
        self._dimensions = fields.integer("dimensions", 0, 1, width) if "dimensions" in fields.values else None
        self._normalize = _optional_flag(fields, "normalize")
        input_type = _one_of(fields, "input_type", list(_INPUT_TYPES))
        input_options = read_input_options(fields, pooling)._replace(task=_INPUT_TYPES.get(input_type))
        self.inputs = [PoolingInput(prompt, None, input_options) for prompt in prompts]
        self.params = request_params(fields)

    def vectors(self, collector: OutputCollector) -> list[Vector]:
        return [
            _cut_and_normalized(vector, self._pooling, self._dimensions, self._normalize).astype(np.float32)
            for vector in finished_vectors(collector)
        ]

    def embeddings(self, collector: OutputCollector) -> list[Embedding]:
        pairs = zip(self.vectors(collector), collector.results, strict=True)
        return [Embedding(vector.tolist(), result.prompt_token_ids) for vector, result in pairs]


class Reranker:
    """Holds the inputs and parameters of one `rerank` call, and scores it. An embedding model ranks by similarity."""

    def __init__(
        self, model_config: ModelConfig, query: Any, documents: Any, options: Mapping[str, Any], cuts: bool = True
    ) -> None:
        """With `cuts`, a document that is too long is truncated. Otherwise it has the whole call refused."""
        self._pooling = pooling_of(model_config, "reranking")
        if len(self._pooling.labels) > 1:
            cause = f"a reranker gives one score, and this model has {len(self._pooling.labels)} labels"
            raise InvalidRequestError(f"{cause}: use classify", "model")
        self.documents = list(as_list("documents", documents, "a list of texts"))
        for name, texts in (("query", [query]), ("documents", self.documents)):
            if not all(isinstance(text, str) for text in texts):
                raise InvalidRequestError(f"{name} must be text", name)
        fields = given_options(options, RerankOptions.__optional_keys__)
        self._top_n = fields.integer("top_n", 0, 0) or None
        self._uses_activation = fields.flag("use_activation", True)
        self.inputs = self._inputs(query, fields)
        self.params = request_params(fields)
        if cuts:
            self.params.setdefault("truncate_prompt_tokens", -1)

    def rankings(self, collector: OutputCollector) -> list[Ranking]:
        scores = self.scores(finished_vectors(collector))
        rankings = [Ranking(index, float(score), self.documents[index]) for index, score in enumerate(scores)]
        return sorted(rankings, key=lambda ranking: -ranking.relevance_score)[: self._top_n]

    def _inputs(self, query: str, fields: Fields) -> list[PoolingInput]:
        instruction = fields.values.get("instruction")
        if not isinstance(instruction, str | None):
            raise InvalidRequestError("instruction must be text", "instruction")
        options = read_input_options(fields, self._pooling)._replace(instruction=instruction or None)
        query_limit = fields.integer("max_tokens_per_query", 0, 0)
        document_limit = fields.integer("max_tokens_per_doc", 0, 0)
        if self._pooling.scores_pairs or not self.documents:
            for_pairs = options._replace(text_limits=(query_limit, document_limit))
            return [PoolingInput(query, document, for_pairs) for document in self.documents]
        for_query = options._replace(task="query", text_limits=(query_limit,))
        for_documents = options._replace(
            task="document", text_limits=(document_limit,), prompt_name=None, instruction=None
        )
        documents = [PoolingInput(document, None, for_documents) for document in self.documents]
        return [PoolingInput(query, None, for_query), *documents]

    def scores(self, vectors: list[_Vector64]) -> list[float]:
        """Returns each document's score, from the vectors of `inputs`."""
        pooling = self._pooling
        if pooling.scores_pairs:
            activation = _ACTIVATIONS[pooling.score_activation if self._uses_activation else "identity"]
            return [np.float32(activation(vector[0])).item() for vector in vectors]
        embeddings = [_cut_and_normalized(vector, pooling) for vector in vectors]  # the query's comes first
        similarity = _SIMILARITIES[pooling.similarity]
        return [np.float32(similarity(embeddings[0], document)).item() for document in embeddings[1:]]


def given_options(options: Mapping[str, Any], names: frozenset[str]) -> Fields:
    """Returns the options that are set, and refuses one that is not among `names`."""
    for name in options.keys() - names:
        raise InvalidRequestError(unknown_name("keyword", name, names), name)
    return Fields({name: value for name, value in options.items() if value is not None})


def request_params(fields: Fields) -> dict[str, Any]:
    return {name: fields.values[name] for name in PARAM_NAMES if name in fields.values}


def read_input_options(fields: Fields, pooling: Pooling) -> InputOptions:
    variables = plain_data(fields.values.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(variables, dict) or "messages" in variables:
        raise InvalidRequestError("chat_template_kwargs must be an object without messages", "chat_template_kwargs")
    return InputOptions(
        prompt_name=_one_of(fields, "prompt_name", list(pooling.reading.prompts)),
        template_variables=variables,
        add_special_tokens=_optional_flag(fields, "add_special_tokens"),
        truncation_side=_one_of(fields, "truncation_side", ["left", "right"]),
    )


def _optional_flag(fields: Fields, name: str) -> bool | None:
    return fields.flag(name, False) if name in fields.values else None


def _one_of(fields: Fields, name: str, choices: list[str]) -> Any:
    value = fields.values.get(name)
    if value is not None and not (isinstance(value, str) and value in choices):
        wanted = f"must be one of {', '.join(choices)}" if choices else "cannot be set: this model has no such names"
        raise InvalidRequestError(f"{name} {wanted}", name)
    return value


def finished_vectors(collector: OutputCollector) -> list[_Vector64]:
    if len(collector.vectors) < collector.num_outputs:
        raise EngineError("the request was aborted")
    return [
        np.frombuffer(collector.vectors[index], np.float32).astype(np.float64) for index in range(collector.num_outputs)
    ]


def _cut_and_normalized(
    vector: _Vector64, pooling: Pooling, dimensions: int | None = None, normalize: bool | None = None
) -> _Vector64:
    if dimensions is None and normalize is None:
        # sentence-transformers cuts to a saved truncate_dim last, so the result is shorter than a unit vector.
        if pooling.normalizes:
            vector = _unit(vector)
        return vector[: pooling.truncate_dim]
    vector = vector[: dimensions or pooling.truncate_dim]
    normalizes = pooling.normalizes if normalize is None else normalize
    return _unit(vector) if normalizes else vector


def _length(vector: _Vector64) -> float:
    return float(np.sqrt(np.square(vector).sum()))


def _unit(vector: _Vector64) -> _Vector64:
    return vector / max(_length(vector), 1e-12)
