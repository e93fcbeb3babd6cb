"""Turns the pieces for one call's requests into deltas, and adds those up into results."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from continuo.configs.errors import AsleepError, EngineError
from continuo.managers.chat.reply_parser import Part, ReplyParser
from continuo.managers.messages import Finish, Request, TextPiece, TokenLogprobs
from continuo.managers.outputs import Delta, Logprob, Output, Result, ToolCall
from continuo.managers.vocabulary import Vocabulary

LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity


@dataclass(slots=True)
class _Scoring:
    """A prompt whose logprobs have not come. They come with its first choice, and the others wait for that."""

    num_logprobs: int
    held: list[TextPiece] = field(default_factory=list)


@dataclass(slots=True)
class _Open:
    index: int  # across the whole call, as OpenAI's choices are counted
    result: Result
    output: Output
    parser: ReplyParser | None
    scoring: _Scoring | None  # until its first delta
    experts: list[bytes] | None  # if they are wanted
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


class OutputCollector:
    def __init__(
        self, request_id: str, requests: Sequence[Request], vocabulary: Vocabulary, routes_shape: tuple[int, int]
    ) -> None:
        self._request_id, self._routes_shape = request_id, routes_shape
        self._vocabulary = vocabulary
        self.results: list[Result] = []
        self._open: dict[int, _Open] = {}
        self.logprobs_to_come = 0  # for the prompts, counted once for each output
        for request in requests:
            result, scoring = Result(request_id, request.prompt_token_ids, []), None
            self.results.append(result)
            if (count := request.sampling.prompt_logprobs) is not None:
                scoring = _Scoring(len(request.prompt_token_ids) * (count + 1))
                self.logprobs_to_come += scoring.num_logprobs * len(request.choices)
            for choice in request.choices:
                output = Output(choice.index, "", [], None if request.sampling.logprobs is None else [])
                result.outputs.append(output)
                parser = ReplyParser(request.reply) if request.reply else None
                experts: list[bytes] | None = [] if request.sampling.routed_experts else None
                self._open[choice.sequence_id] = _Open(len(self._open), result, output, parser, scoring, experts)
        self.outputs = [own.output for own in self._open.values()]  # by a delta's index
        self.num_outputs = len(self._open)
        self.num_prompt_tokens = sum(len(request.prompt_token_ids) for request in requests)
        self.num_tokens = self.num_reasoning_tokens = self.num_logprobs = 0
        self.keeps_logprobs = True  # in the results, as well as in the deltas
        self.vectors: dict[int, bytes] = {}  # by output, from a model that pools
        self._prompt_experts: dict[int, bytes] = {}  # by the id of a result that is only scored
        self._failures: list[tuple[Result, str]] = []

    @property
    def num_unfinished(self) -> int:
        return len(self._open)

    @property
    def num_cached_tokens(self) -> int:
        return sum(result.num_cached_tokens for result in self.results)

    def add(self, pieces: Iterable[TextPiece]) -> list[Delta]:
        deltas: list[Delta] = []
        for piece in pieces:
            own = self._open[piece.sequence_id]
            if own.scoring and own.result.prompt_logprobs is None:
                deltas += self._add_before_scores(own, own.scoring, piece)
                continue
            result, output = own.result, own.output
            delta = Delta(self._request_id, own.index, piece.text, [])
            if own.scoring:
                self.logprobs_to_come -= own.scoring.num_logprobs
                delta.prompt_logprobs, own.scoring = result.prompt_logprobs, None
            if piece.num_cached_tokens and output.index == 0:
                result.num_cached_tokens = piece.num_cached_tokens
            if piece.token_id is not None:
                self.num_tokens += 1
                delta.token_ids.append(piece.token_id)
                output.token_ids.append(piece.token_id)
                if own.experts is not None and piece.logprobs and piece.logprobs.experts:
                    own.experts.append(piece.logprobs.experts)
                if piece.logprobs and output.logprobs is not None:
                    delta.logprobs = [self._logprobs(piece.token_id, piece.logprobs)]
                    if self.keeps_logprobs:
                        output.logprobs += delta.logprobs
                        self.num_logprobs += len(delta.logprobs[0])
            if own.parser:
                self.num_reasoning_tokens += own.parser.is_reasoning and piece.token_id is not None
                _divide(own, delta, own.parser.feed(piece.text, piece.ending is not None))
            own.texts.append(delta.text)
            if piece.ending:
                delta.weight_version = result.weight_version = piece.weight_version
                self._close(self._open.pop(piece.sequence_id), delta, piece.ending)
            deltas.append(delta)
        return deltas

    def raise_any_failure(self) -> None:
        if self._failures:
            result, cause = self._failures[0]
            if cause == str(asleep := AsleepError()):  # it came as the engine fell asleep
                raise asleep
            place = next(place for place, other in enumerate(self.results) if other is result)
            raise EngineError(f"prompt {place}: {cause}" if len(self.results) > 1 else cause, self.results)

    def _add_before_scores(self, own: _Open, scoring: _Scoring, piece: TextPiece) -> list[Delta]:
        if own.output.index:
            scoring.held.append(piece)
            return []
        # There are none if the request was aborted first.
        scored = zip(own.result.prompt_token_ids[1:], piece.prompt_logprobs or (), strict=False)
        own.result.prompt_logprobs = [None, *(self._logprobs(*pair) for pair in scored)]
        if piece.prompt_logprobs and (experts := piece.prompt_logprobs[-1].experts):
            self._prompt_experts[id(own.result)] = experts
        return self.add([piece, *scoring.held])

    def _close(self, own: _Open, delta: Delta, ending: Finish) -> None:
        output = own.output
        has_called = own.parser and output.tool_calls and not own.parser.is_in_call and ending.reason == "stop"
        delta.finish_reason = output.finish_reason = "tool_calls" if has_called else ending.reason
        delta.stop_reason = output.stop_reason = ending.stop_reason
        output.text, output.reasoning = "".join(own.texts), "".join(own.thoughts)
        if own.experts is not None:
            data = bytearray().join(own.experts or [self._prompt_experts.get(id(own.result), b"")])
            delta.routed_experts = output.routed_experts = np.frombuffer(data, np.uint16).reshape(
                -1, *self._routes_shape
            )
        if ending.vector:
            self.vectors[own.index] = ending.vector
        if ending.error:
            self._failures.append((own.result, ending.error))

    def _logprobs(self, token_id: int, reported: TokenLogprobs) -> dict[int, Logprob]:
        ranked = enumerate(zip(reported.top_ids, reported.top_logprobs, strict=True), start=1)
        return {
            candidate: Logprob(max(logprob, LOWEST_LOGPROB), rank, self._vocabulary.text(candidate))
            for rank, (candidate, logprob) in [(reported.rank, (token_id, reported.logprob)), *ranked]
        }


def _divide(own: _Open, delta: Delta, parts: list[Part]) -> None:
    delta.text, calls = "", own.output.tool_calls
    for kind, text in parts:
        if kind == "text":
            delta.text += text
        elif kind == "reasoning":
            delta.reasoning += text
            own.thoughts.append(text)
        elif kind == "call":
            name = hashlib.sha256(f"{delta.request_id} {delta.index} {len(calls)}".encode())  # the same on every rank
            calls.append(ToolCall(len(calls), f"call_{name.hexdigest()[:24]}", text, ""))
            delta.tool_calls += (ToolCall(calls[-1].index, calls[-1].id, text, ""),)
        else:
            calls[-1].arguments += text
            if not delta.tool_calls:
                delta.tool_calls = (ToolCall(calls[-1].index, None, None, ""),)
            delta.tool_calls[-1].arguments += text
