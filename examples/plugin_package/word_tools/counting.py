"""A category of this package's own, with a plugin and a gRPC service."""

from collections import Counter
from collections.abc import AsyncIterator, Iterator
from typing import Any

import msgspec

from continuo.plugins import Category, Models, Plugin


class Count(msgspec.Struct):
    word: str
    times: int


class WordCounter(Plugin[str, Count]):
    category = "counting"

    def __init__(self, least: int = 1) -> None:
        self.least = least

    def run(self, request: str) -> Iterator[Count]:
        if not request.split():
            raise ValueError("the text has no words")
        for word, times in Counter(request.split()).most_common():
            if times >= self.least:
                yield Count(word, times)


def add_services(server: Any, models: Models) -> list[str]:
    import grpc

    messages, services = grpc.protos_and_services("word_tools/counting.proto")

    class Counting:
        async def Count(self, request: Any, context: Any) -> AsyncIterator[Any]:
            async for count in models.run("counting", request.model, request.text):
                yield messages.WordCount(word=count.word, times=count.times)

    services.add_CountingServicer_to_server(Counting(), server)
    return ["word_tools.Counting"]


COUNTING = Category("counting", request=str, reply=Count, add_grpc_services=add_services)
