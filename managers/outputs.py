"""What callers get back. A whole reply is the sum of the deltas that a stream would give."""

from collections.abc import Iterable, Sequence

import msgspec

from continuo.configs.errors import EngineError
from continuo.managers.messages import FinishReason, Request, TextPiece, TokenLogprobs
from continuo.managers.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


class Logprob(msgspec.Struct, frozen=True, gc=False):
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str


class Delta(msgspec.Struct):
    """A streamed piece of one output. `text` may lag `token_ids` while a stop string is being ruled out."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None


class Output(msgspec.Struct):
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the likeliest ones
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(step[token_id].logprob for token_id, step in zip(self.token_ids, self.logprobs, strict=True))


class Result(msgspec.Struct):
    request_id: str
    prompt_token_ids: list[int]
    outputs: list[Output]
    num_cached_tokens: int = 0
    prompt: str | None = None  # if it was given as text

    @property
    def text(self) -> str:
        return self.outputs[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids

    @property
    def logprobs(self) -> list[dict[int, Logprob]] | None:
        return self.outputs[0].logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason


class OutputCollector:
    """Turns the pieces for one call's requests into deltas, and adds those up into results.

    A delta's index counts outputs across the whole call, as OpenAI's choices do.
    """

    def __init__(self, request_id: str, requests: Sequence[Request], vocabulary: Vocabulary) -> None:
        self._request_id = request_id
        self._vocabulary = vocabulary
        self.results: list[Result] = []
        self._open: dict[int, tuple[int, Result, Output, list[str]]] = {}
        for request in requests:
            result = Result(request_id, request.prompt_token_ids, [])
            self.results.append(result)
            for choice in request.choices:
                output = Output(choice.index, "", [], None if request.sampling.logprobs is None else [])
                result.outputs.append(output)
                self._open[choice.sequence_id] = (len(self._open), result, output, [])
        self.num_outputs = len(self._open)
        self.num_tokens = self.num_logprobs = 0
        self.keeps_logprobs = True  # in the results, as well as in the deltas
        self._failures: list[tuple[Result, str]] = []

    @property
    def num_unfinished(self) -> int:
        return len(self._open)

    def add(self, pieces: Iterable[TextPiece]) -> list[Delta]:
        deltas = []
        for piece in pieces:
            index, result, output, texts = self._open[piece.sequence_id]
            delta = Delta(self._request_id, index, piece.text, [])
            texts.append(piece.text)
            if piece.num_cached_tokens and output.index == 0:
                result.num_cached_tokens = piece.num_cached_tokens
            if piece.token_id is not None:
                self.num_tokens += 1
                delta.token_ids.append(piece.token_id)
                output.token_ids.append(piece.token_id)
                if piece.logprobs and output.logprobs is not None:
                    delta.logprobs = [self._logprobs(piece.token_id, piece.logprobs)]
                    if self.keeps_logprobs:
                        output.logprobs += delta.logprobs
                        self.num_logprobs += len(delta.logprobs[0])
            if piece.ending:
                delta.finish_reason = output.finish_reason = piece.ending.reason
                delta.stop_reason = output.stop_reason = piece.ending.stop_reason
                output.text = "".join(texts)
                del self._open[piece.sequence_id]
                if piece.ending.error:
                    self._failures.append((result, piece.ending.error))
            deltas.append(delta)
        return deltas

    def raise_any_failure(self) -> None:
        if self._failures:
            result, cause = self._failures[0]
            place = next(place for place, other in enumerate(self.results) if other is result)
            raise EngineError(f"prompt {place}: {cause}" if len(self.results) > 1 else cause, self.results)

    def _logprobs(self, token_id: int, reported: TokenLogprobs) -> dict[int, Logprob]:
        ranked = enumerate(zip(reported.top_ids, reported.top_logprobs, strict=True), start=1)
        return {
            candidate: Logprob(max(logprob, LOWEST_LOGPROB), rank, self._vocabulary.text(candidate))
            for rank, (candidate, logprob) in [(reported.rank, (token_id, reported.logprob)), *ranked]
        }
