"""Classification: checks a call's inputs and options, and turns the worker's logits into each label's probability."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from continuo.configs.errors import InvalidRequestError
from continuo.configs.model import ModelConfig
from continuo.managers.collector import OutputCollector
from continuo.managers.outputs import Classification
from continuo.managers.pooling import (
    InputOptions,
    PoolingInput,
    PoolingOptions,
    finished_vectors,
    given_options,
    read_input_options,
    request_params,
)


class ClassifyOptions(PoolingOptions, total=False):
    use_activation: bool | None


class Classifier:
    """Holds the inputs and parameters of one `classify` call, and finishes its scores."""

    def __init__(self, model_config: ModelConfig, prompts: Sequence[Any], options: Mapping[str, Any]) -> None:
        pooling = model_config.pooling
        if not pooling or not pooling.labels:
            raise InvalidRequestError("this model has no head for sequence classification", "model")
        fields = given_options(options, ClassifyOptions.__optional_keys__)
        self._labels = pooling.labels
        self._activation = pooling.label_activation if fields.flag("use_activation", True) else "identity"
        input_options = read_input_options(fields, pooling)
        self.inputs = [_input_of(prompt, input_options) for prompt in prompts]
        self.params = request_params(fields)

    def classifications(self, collector: OutputCollector) -> list[Classification]:
        classifications = []
        for logits, result in zip(finished_vectors(collector), collector.results, strict=True):
            probs = self._activated(logits).astype(np.float32).tolist()
            classifications.append(Classification(self._labels[logits.argmax()], probs, result.prompt_token_ids))
        return classifications

    def _activated(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        if self._activation == "identity":
            return logits
        log_total = np.logaddexp.reduce(logits) if self._activation == "softmax" else np.logaddexp(0, logits)
        probs: NDArray[np.float64] = np.exp(logits - log_total)
        return probs


def _input_of(prompt: Any, options: InputOptions) -> PoolingInput:
    """Takes text, token ids, or a pair in the form that transformers' pipeline has."""
    match prompt:
        case {"text": str(text), "text_pair": str(second), **rest} if not rest:
            return PoolingInput(text, second, options)
        case {"text": str(text), **rest} if not rest:
            return PoolingInput(text, None, options)
        case Mapping():
            raise InvalidRequestError("an object to classify must have text, may have text_pair, and no more", "input")
    return PoolingInput(prompt, None, options)
