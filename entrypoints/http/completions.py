"""OpenAI's text completions."""

import codecs
from collections import Counter, defaultdict
from typing import Any

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.arguments import prompt_list
from continuo.entrypoints.http.bodies import CompletionBody
from continuo.entrypoints.http.exchange import Json
from continuo.managers.outputs import Delta, Output
from continuo.managers.vocabulary import Vocabulary

_OPENAI_MAX_TOKENS = 16


def translate_completion(body: CompletionBody, params: Json, model_defaults: Json) -> tuple[list[Any], Json]:
    if body.prompt == []:
        raise InvalidRequestError("prompt is an empty list", "prompt")
    if not {"max_tokens", "max_new_tokens"} & (params.keys() | model_defaults.keys()):
        least = params.get("min_tokens")
        params = params | {"max_tokens": max(_OPENAI_MAX_TOKENS, least if isinstance(least, int) else 0)}
    if params.get("logprobs") is False:  # chat's spelling
        params = params | {"logprobs": None}
    return prompt_list(body.prompt), params


class CompletionDialect:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, vocabulary: Vocabulary, hides_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._hidden = vocabulary.special_ids if hides_special_tokens else frozenset()
        self._decoders: dict[int, codecs.IncrementalDecoder] = defaultdict(
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._offsets: Counter[int] = Counter()

    def opening(self) -> None:
        return None

    def content(self, index: int, part: Delta | Output) -> Json:
        if part.logprobs is None:
            return {"text": part.text, "logprobs": None}
        chosen = [step[token_id] for token_id, step in zip(part.token_ids, part.logprobs, strict=True)]
        offsets = []
        for token_id in part.token_ids:  # the tokens of one character share its offset
            offsets.append(self._offsets[index])
            if token_id not in self._hidden:
                self._offsets[index] += len(self._decoders[index].decode(self._vocabulary[token_id]))
        # Two tokens can read the same. Sorted so, the likelier one's value is what stays.
        least_first = [sorted(step.values(), key=lambda entry: -entry.rank) for step in part.logprobs]
        tops = [{entry.decoded_token: entry.logprob for entry in step} for step in least_first]
        logprobs = {
            "tokens": [entry.decoded_token for entry in chosen],
            "token_logprobs": [entry.logprob for entry in chosen],
            "top_logprobs": [dict(sorted(top.items(), key=lambda item: -item[1])) for top in tops],
            "text_offset": offsets,
        }
        return {"text": part.text, "logprobs": logprobs}
