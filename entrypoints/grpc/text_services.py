"""gRPC's generation, chat and embeddings. Engines and plugins both answer them, through `Catalog.run`."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import asdict

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.grpc.schema import messages
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.managers.plugins import EmbeddingRequest, TextRequest


def sampling_params(sampling: Any) -> dict[str, Any]:
    """Returns the fields that a `Sampling` message has set, with repeated ones as lists."""
    params = {}
    for field, value in sampling.ListFields():
        params[field.name] = value if isinstance(value, str | int | float) else list(value)
    return params


class Generation:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Generate(self, request: Any, context: Any) -> None:
        if bool(request.prompt) == bool(request.token_ids):
            raise InvalidRequestError("give either prompt or token_ids")
        prompt = request.prompt or list(request.token_ids)
        text_request = TextRequest(prompt=prompt, params=sampling_params(request.sampling))
        await write_all(context, messages.TextDelta, self._catalog.run("llm", request.model, text_request))

    async def Chat(self, request: Any, context: Any) -> None:
        turns = [{"role": message.role, "content": message.content} for message in request.messages]
        text_request = TextRequest(messages=turns, params=sampling_params(request.sampling))
        await write_all(context, messages.TextDelta, self._catalog.run("llm", request.model, text_request))


class Embeddings:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Embed(self, request: Any, context: Any) -> Any:
        if not request.texts:
            raise InvalidRequestError("texts is empty")
        dimensions = request.dimensions if request.HasField("dimensions") else None
        embedding_request = EmbeddingRequest(list(request.texts), dimensions)
        with self._catalog.admission.admit(len(request.texts)):
            replies = self._catalog.run_admitted("embedding", request.model, embedding_request)
            vectors = [asdict(vector) async for vector in replies]
        return messages.EmbedReply(vectors=vectors)


async def write_all(context: Any, message_type: Any, replies: AsyncGenerator[Any, None]) -> None:
    """Writes each reply as a message of `message_type`, whose fields it has."""
    names = message_type.DESCRIPTOR.fields_by_name
    async with contextlib.aclosing(replies):
        async for reply in replies:
            await context.write(message_type(**{name: getattr(reply, name) for name in names}))
