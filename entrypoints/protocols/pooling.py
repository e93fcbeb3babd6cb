"""OpenAI's embeddings, reranking as Jina, Cohere and vLLM have it, vLLM's scoring, and classification."""

import base64
from typing import Any

import msgspec
from numpy.typing import NDArray

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.arguments import prompt_list
from continuo.entrypoints.protocols.bodies import Body, Json, parse_body
from continuo.entrypoints.protocols.pooling_bodies import ClassifyBody, EmbeddingsBody, RerankBody, ScoreBody
from continuo.entrypoints.protocols.service import Service
from continuo.entrypoints.protocols.translation import Translation
from continuo.managers.classification import Classifier, ClassifyOptions
from continuo.managers.collector import OutputCollector
from continuo.managers.pooling import PARAM_NAMES, EmbedOptions, Reranker, RerankOptions
from continuo.managers.sampling_params import set_once
from continuo.managers.scoring import Scorer
from continuo.managers.validation import well_formed

_MEDIA_KEYS = ("image", "image_url", "video", "content")
_RERANK_ALIASES = {"instruct": "instruction", "top_k": "top_n"}
_SCORE_ALIASES = {
    **dict.fromkeys(("text_1", "data_1"), "queries"),
    **dict.fromkeys(("text_2", "data_2", "items"), "documents"),
}


class _PoolingTranslation(Translation):
    category = "embedding"

    def _head(self, prefix: str) -> Json:
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], self._totals.num_prompt_tokens)
        return {"id": f"{prefix}-{self._request_id}", "model": self._model_name, "usage": usage}


class Embeddings(_PoolingTranslation):
    body_type = EmbeddingsBody

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, EmbeddingsBody)
        super().__init__(body, service)
        if body.input == []:
            raise InvalidRequestError("input is an empty list", "input")
        options = _options(body, params, EmbedOptions.__optional_keys__, {"use_activation": "normalize"})
        prompts = [_text_of(item, "input") for item in prompt_list(body.input)]
        self._call = service.backend.embedding_call(prompts, options)
        self.prompts = self._call.inputs
        self.params = self._call.params
        self._format = body.encoding_format

    def whole(self) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(self._call.vectors(self._totals))
        ]
        return self._head("embd") | {"object": "list", "created": self._created, "data": data}

    def _encoded(self, vector: NDArray[Any]) -> Any:
        if self._format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class Rerank(_PoolingTranslation):
    body_type = RerankBody

    @staticmethod
    def suits(num_labels: int) -> bool:
        return num_labels == 1

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, RerankBody)
        super().__init__(body, service)
        options = _options(body, params, RerankOptions.__optional_keys__, _RERANK_ALIASES)
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        documents = [_text_of(document, "documents") for document in given]
        self._reranker = Reranker(service.client.model_config, body.query, documents, options, cuts=body.truncation)
        self.prompts = self._reranker.inputs
        self.params = self._reranker.params
        self._returns_documents = body.return_documents

    def whole(self) -> Json:
        assert isinstance(self._totals, OutputCollector)  # only an engine has this route
        results = []
        for ranking in self._reranker.rankings(self._totals):
            result: Json = {"index": ranking.index, "relevance_score": ranking.relevance_score}
            if self._returns_documents:
                result["document"] = {"text": well_formed(ranking.document)}
            results.append(result)
        return self._head("rerank") | {"results": results}


class Score(_PoolingTranslation):
    body_type = ScoreBody
    suits = staticmethod(Rerank.suits)

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, ScoreBody)
        super().__init__(body, service)
        options = _options(body, params, RerankOptions.__optional_keys__ | {"queries", "documents"}, _SCORE_ALIASES)
        queries = options.pop("queries")
        documents = options.pop("documents")
        self._scorer = Scorer(service.client.model_config, queries, documents, options)
        self.prompts = self._scorer.inputs
        self.params = self._scorer.params

    def whole(self) -> Json:
        assert isinstance(self._totals, OutputCollector)  # only an engine has this route
        scores = self._scorer.scores(self._totals)
        data = [{"index": index, "object": "score", "score": score} for index, (score, _) in enumerate(scores)]
        return self._head("score") | {"object": "list", "created": self._created, "data": data}


class Classify(_PoolingTranslation):
    body_type = ClassifyBody

    @staticmethod
    def suits(num_labels: int) -> bool:
        return num_labels > 1

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, ClassifyBody)
        super().__init__(body, service)
        if body.input == []:
            raise InvalidRequestError("input is an empty list", "input")
        options = _options(body, params, ClassifyOptions.__optional_keys__, {})
        self._classifier = Classifier(service.client.model_config, prompt_list(body.input), options)
        self.prompts = self._classifier.inputs
        self.params = self._classifier.params

    def whole(self) -> Json:
        assert isinstance(self._totals, OutputCollector)  # only an engine has this route
        data = [
            {"index": index, "label": result.label, "probs": result.probs, "num_classes": len(result.probs)}
            for index, result in enumerate(self._classifier.classifications(self._totals))
        ]
        return self._head("classify") | {"object": "list", "created": self._created, "data": data}


def _options(body: Body, params: Json, names: frozenset[str], aliases: dict[str, str]) -> Json:
    """Gathers the keywords of `embed`, `rerank` or `classify`. `aliases` maps other APIs' names to those."""
    fields = msgspec.structs.asdict(body) | {name: params[name] for name in PARAM_NAMES if name in params}
    options = {name: fields.get(name) for name in names}
    for alias, name in aliases.items():
        set_once(options, name, fields[alias], alias)
    return options


def _text_of(item: Any, field: str) -> Any:
    """Unwraps `{"text": ...}`. Its other keys are the caller's notes, unless they hold more for the model to read."""
    if not isinstance(item, dict):
        return item
    for key in _MEDIA_KEYS:
        if item.get(key):
            raise InvalidRequestError(f"{key} in {field} is not supported: this model reads only text", field)
    if not isinstance(item.get("text"), str):
        raise InvalidRequestError(f"an object in {field} must have text", field)
    return item["text"]
