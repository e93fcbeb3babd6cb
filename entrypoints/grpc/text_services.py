"""Generation, chat and embeddings."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import asdict

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.grpc.schema import messages
from continuo.entrypoints.hosting.catalog import Catalog
from continuo.managers.plugins import EmbeddingRequest, TextRequest


def sampling_params(sampling: Any) -> dict[str, Any]:
    return {
        field.name: own if isinstance(own, str | int | float) else list(own) for field, own in sampling.ListFields()
    }


class Generation:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Generate(self, request: Any, context: Any) -> None:
        if bool(request.prompt) == bool(request.token_ids):
            raise InvalidRequestError("give either prompt or token_ids")
        asked = TextRequest(prompt=request.prompt or list(request.token_ids), params=sampling_params(request.sampling))
        await write_all(context, messages.TextDelta, self._catalog.run("llm", request.model, asked))

    async def Chat(self, request: Any, context: Any) -> None:
        turns = [{"role": own.role, "content": own.content} for own in request.messages]
        asked = TextRequest(messages=turns, params=sampling_params(request.sampling))
        await write_all(context, messages.TextDelta, self._catalog.run("llm", request.model, asked))


class Embeddings:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def Embed(self, request: Any, context: Any) -> Any:
        if not request.texts:
            raise InvalidRequestError("texts is empty")
        asked = EmbeddingRequest(list(request.texts), request.dimensions if request.HasField("dimensions") else None)
        with self._catalog.gate.admit(len(asked.texts)):
            vectors = [asdict(own) async for own in self._catalog.run_admitted("embedding", request.model, asked)]
        return messages.EmbedReply(vectors=vectors)


async def write_all(context: Any, message_type: Any, replies: AsyncGenerator[Any, None]) -> None:
    """The messages have the fields of the plugins' replies."""
    async with contextlib.aclosing(replies):
        async for reply in replies:
            await context.write(message_type(**asdict(reply)))
