"""Answers one generation request, whole or as server-sent events. A protocol supplies only the shapes."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any, Protocol

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from continuo.configs.errors import EngineError, InvalidRequestError
from continuo.configs.limits import MAX_WHOLE_LOGPROBS
from continuo.entrypoints.async_engine import AsyncEngine, AsyncStream
from continuo.entrypoints.http.bodies import Body
from continuo.entrypoints.http.errors import describe_error, json_response
from continuo.entrypoints.http.gate import Gate
from continuo.managers.outputs import Delta, Output
from continuo.managers.validation import num_choices

Json = dict[str, Any]
_MOST_UNREAD = 2048  # tokens that a stream may run ahead of its client, beyond what the sockets hold
_QUICK_ENTRIES = 1000  # a larger reply is built off the event loop
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Dialect(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def opening(self) -> Json | None:
        """What a streamed choice starts with, if anything."""

    def content(self, index: int, part: Delta | Output) -> Json:
        """A choice's text and logprobs."""


class Exchange(Response):
    def __init__(
        self,
        engine: AsyncEngine,
        gate: Gate,
        prompts: list[Any],
        params: Json,
        dialect: Dialect,
        body: Body,
        model_name: str,
    ) -> None:
        super().__init__()
        self._sequences = len(prompts) * num_choices(params)
        self._admission = gate.admit(self._sequences)
        self._stream, self._dialect, self._body = AsyncStream(engine, prompts, params), dialect, body
        self._head = {
            "id": f"{dialect.id_prefix}-{self._stream.request_id}",
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._admission:
            await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            await self._stream._start()  # a refusal is raised here, before any header has gone out
            self._collector = self._stream._call.collector
            self._prompt_tokens = sum(len(result.prompt_token_ids) for result in self._collector.results)
            if self._body.stream:
                self._collector.keeps_logprobs = False
                self._stream._call.bound_unread(_MOST_UNREAD + 16 * self._sequences)
                await self._send_events(send)
            else:
                await (await self._whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._stream.abort()

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._stream.abort()

    async def _whole(self) -> Response:
        while await self._stream._next_deltas():
            if self._collector.num_logprobs > MAX_WHOLE_LOGPROBS:
                message = f"this reply would hold more than {MAX_WHOLE_LOGPROBS} logprobs; stream it, or ask for less"
                raise InvalidRequestError(message, "logprobs")
        is_quick = self._collector.num_logprobs + self._sequences < _QUICK_ENTRIES
        return self._reply() if is_quick else await asyncio.to_thread(self._reply)

    def _reply(self) -> Response:
        # Choice by choice, because the encoder holds the GIL and the unencoded form is large.
        choices = [
            msgspec.Raw(msgspec.json.encode(self._choice(index, output) | prompt))
            for index, output, prompt in self._outputs()
        ]
        return json_response(self._head | {"choices": choices, "usage": self._usage(self._collector.num_tokens)})

    async def _send_events(self, send: Send) -> None:
        async def write(events: list[Json], end: bytes = b"") -> None:
            data = b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events) + end
            await send({"type": "http.response.body", "body": data, "more_body": not end})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        prompts = {index: prompt for index, _, prompt in self._outputs()}
        if opening := self._dialect.opening():
            openings = [{"index": i, **opening, "finish_reason": None, **prompts.pop(i)} for i in list(prompts)]
            await write([self._chunk(choice, 0) for choice in openings])
        tokens, last = 0, []
        try:
            while deltas := await self._stream._next_deltas():
                events = []
                for delta in deltas:
                    tokens += len(delta.token_ids)
                    if delta.text or delta.finish_reason or delta.logprobs or self._body.return_token_ids:
                        events.append(
                            self._chunk(self._choice(delta.index, delta) | prompts.pop(delta.index, {}), tokens)
                        )
                await write(events)
            if self._body.stream_options.include_usage:
                last = [self._head | {"choices": [], "usage": self._usage(tokens)}]
        except EngineError as error:
            last = [describe_error(error)[1]]
        await write(last, end=b"data: [DONE]\n\n")

    def _outputs(self) -> Iterator[tuple[int, Output, Json]]:
        """Each choice's index and output, and what it says about its prompt."""
        pairs = ((result, output) for result in self._collector.results for output in result.outputs)
        for index, (result, output) in enumerate(pairs):
            yield index, output, {"prompt_token_ids": result.prompt_token_ids} if self._body.return_token_ids else {}

    def _choice(self, index: int, part: Delta | Output) -> Json:
        choice = {"index": index, **self._dialect.content(index, part), "finish_reason": part.finish_reason}
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _chunk(self, choice: Json, tokens: int) -> Json:
        chunk = self._head | {"choices": [choice]}
        if self._body.stream_options.include_usage:
            chunk["usage"] = self._usage(tokens) if self._body.stream_options.continuous_usage_stats else None
        return chunk

    def _usage(self, completion_tokens: int) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": self._prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in self._collector.results)},
        }
