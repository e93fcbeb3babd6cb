"""For protocols whose reply is a list of blocks: runs of reasoning and of text, and tool calls."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from continuo.entrypoints.protocols.bodies import Body, Json
from continuo.entrypoints.protocols.translation import Service, Translation
from continuo.managers.outputs import Delta, Output, ToolCall

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockTranslation(Translation):
    """A whole reply is made of the very blocks that a stream would have sent."""

    def __init__(self, body: Body, service: Service) -> None:
        super().__init__(body, service)
        self._blocks: list[Block] = []

    @abc.abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abc.abstractmethod
    def _grown(self, block: Block, piece: str) -> list[Json]: ...

    @abc.abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @property
    def _output(self) -> Output:
        return self._collector.results[0].outputs[0]

    def absorb(self, deltas: list[Delta]) -> None:
        self.events(deltas)

    def events(self, deltas: list[Delta]) -> list[Json]:
        return [event for delta in deltas for event in self._events_of(delta)]

    def _events_of(self, delta: Delta) -> Iterator[Json]:
        blocks = self._blocks
        for kind, piece, call in _parts(delta, is_first=not blocks):
            if call or not blocks or blocks[-1].kind != kind:
                yield from self._close_last()
                blocks.append(Block(len(blocks), kind, call))
                yield from self._opened(blocks[-1])
            if piece:
                blocks[-1].pieces.append(piece)
                yield from self._grown(blocks[-1], piece)
        if delta.finish_reason:
            yield from self._close_last()

    def _close_last(self) -> list[Json]:
        if not self._blocks:
            return []
        self._blocks[-1].is_open = False
        return self._closed(self._blocks[-1])


def _parts(delta: Delta, is_first: bool) -> list[tuple[Kind, str, ToolCall | None]]:
    """In the order that they were written. A reply with nothing in it gets an empty text, which clients index."""
    parts: list[tuple[Kind, str, ToolCall | None]] = [("reasoning", delta.reasoning, None)] if delta.reasoning else []
    parts += [("call", call.arguments, None) for call in delta.tool_calls if call.id is None]
    if delta.text or (is_first and delta.finish_reason and not parts and not delta.tool_calls):
        parts.append(("text", delta.text, None))
    return parts + [("call", call.arguments, call) for call in delta.tool_calls if call.id is not None]
