"""OpenAI's completions, chat and embeddings, for a model that a plugin runs."""

import base64
import contextlib
import time
import uuid
from collections.abc import AsyncGenerator

import numpy as np
from fastapi import Request, Response

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.arguments import prompt_list
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.entrypoints.hosting.hosted import Hosted
from continuo.entrypoints.http.errors import json_response
from continuo.entrypoints.http.reading import unless_disconnected
from continuo.entrypoints.http.streaming import EVENTS, Streamed, event
from continuo.entrypoints.protocols.bodies import Json, parse_body
from continuo.entrypoints.protocols.chat import ChatBody
from continuo.entrypoints.protocols.completions import CompletionBody
from continuo.entrypoints.protocols.pooling import EmbeddingsBody
from continuo.managers.plugins import EmbeddingRequest, TextDelta, TextRequest

_ONLY_THE_ENGINES = ("tools", "logprobs", "prompt_logprobs", "echo", "return_routed_experts")


async def answer_by_plugin(request: Request, catalog: Catalog, model: Hosted, parsed: Json) -> Response:
    path = request.scope["route"].path
    if path == "/v1/embeddings":
        return json_response(await unless_disconnected(request, _embed(catalog, model, parsed)))
    if path not in ("/v1/completions", "/v1/chat/completions"):
        raise InvalidRequestError(f"{model.name} is run by a plugin, which does not have this route", "model")
    for name in [*filter(parsed.get, _ONLY_THE_ENGINES), *["n"] * (parsed.get("n") not in (None, 1))]:
        raise InvalidRequestError(f"{name} is not supported by a plugin's model", name, "unsupported_parameter")
    reply = _TextReply(catalog, model, parsed, is_chat="chat" in path)
    return (
        Streamed(reply.events(), EVENTS)
        if reply.streams
        else json_response(await unless_disconnected(request, reply.whole()))
    )


class _TextReply:
    def __init__(self, catalog: Catalog, model: Hosted, parsed: Json, is_chat: bool) -> None:
        body, params = parse_body(parsed, ChatBody) if is_chat else parse_body(parsed, CompletionBody)
        params |= {} if body.max_completion_tokens is None else {"max_tokens": body.max_completion_tokens}
        if isinstance(body, ChatBody):
            request = TextRequest(messages=body.messages, params=params)
        elif len(prompts := prompt_list(body.prompt)) == 1:
            request = TextRequest(prompt=prompts[0], params=params)
        else:
            raise InvalidRequestError("a plugin's model takes one prompt at a time", "prompt")
        self.streams, self._has_usage, self._is_chat = body.stream, body.stream_options.include_usage, is_chat
        self._deltas: AsyncGenerator[TextDelta, None] = catalog.run("llm", model.name, request)
        kind = ("chat.completion.chunk" if body.stream else "chat.completion") if is_chat else "text_completion"
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model.name,
        }

    async def whole(self) -> Json:
        deltas = [delta async for delta in self._deltas]
        reason = next((delta.finish_reason for delta in deltas if delta.finish_reason), "stop")
        return self._with_choice("".join(delta.text for delta in deltas), reason) | {"usage": _usage(deltas)}

    async def events(self) -> AsyncGenerator[bytes, None]:
        seen: list[TextDelta] = []
        async with contextlib.aclosing(self._deltas):
            async for delta in self._deltas:
                yield event(self._with_choice(delta.text, delta.finish_reason, has_role=not seen))
                seen.append(delta)
        if not any(delta.finish_reason for delta in seen):
            yield event(self._with_choice("", "stop", has_role=not seen))
        if self._has_usage:
            yield event(self._head | {"choices": [], "usage": _usage(seen)})
        yield b"data: [DONE]\n\n"

    def _with_choice(self, text: str, reason: str | None, has_role: bool = True) -> Json:
        said = {"content": text} | ({"role": "assistant"} if has_role else {})
        content = {"delta" if self.streams else "message": said} if self._is_chat else {"text": text}
        return self._head | {"choices": [{"index": 0, **content, "logprobs": None, "finish_reason": reason}]}


def _usage(deltas: list[TextDelta]) -> Json:
    prompt, made = max((own.prompt_tokens for own in deltas), default=0), sum(len(own.token_ids) for own in deltas)
    return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}


async def _embed(catalog: Catalog, model: Hosted, parsed: Json) -> Json:
    body, _ = parse_body(parsed, EmbeddingsBody)
    if not (texts := prompt_list(body.input)) or not all(isinstance(text, str) for text in texts):
        raise InvalidRequestError("a plugin's model takes text, or a list of texts", "input")
    vectors = [own async for own in catalog.run("embedding", model.name, EmbeddingRequest(texts, body.dimensions))]
    encoded = [
        base64.b64encode(np.array(own.values, "<f4").tobytes()).decode()
        if body.encoding_format == "base64"
        else own.values
        for own in vectors
    ]
    data = [{"object": "embedding", "index": index, "embedding": own} for index, own in enumerate(encoded)]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(own.prompt_tokens for own in vectors))
    return {"object": "list", "model": model.name, "data": data, "usage": usage}
