"""Anthropic's Messages API."""

from typing import Any

import pydantic_core

from continuo.entrypoints.protocols.blocks import Block, BlockTranslation
from continuo.entrypoints.protocols.bodies import Json, parse_body, without_nulls
from continuo.entrypoints.protocols.errors import anthropic_error
from continuo.entrypoints.protocols.messages_input import MessagesBody
from continuo.entrypoints.protocols.translation import Service

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}


def count_tokens(parsed: Json, service: Service) -> Json:
    body, _ = parse_body(parsed, MessagesBody)
    service.check_model(body.model)
    return {"input_tokens": len(service.client.tokenizer.tokenize(body.conversation()))}


class Messages(BlockTranslation):
    body_type = MessagesBody

    def __init__(self, parsed: Json, service: Service) -> None:
        body, params = parse_body(parsed, MessagesBody)
        super().__init__(body, service)
        own = {"stop": body.stop_sequences, "response_format": body.output_config.get("format") or body.output_format}
        self.prompts, self.params = [body.conversation()], params | without_nulls(own)

    def whole(self) -> Json:
        return self._message([_content(block) for block in self._blocks]) | self._ending()

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message([])}]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: Exception) -> list[Json]:
        return [anthropic_error(error)[1]]

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def _grown(self, block: Block, piece: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}]

    def _closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"msg_{self._request_id}", "type": "message", "role": "assistant"}
        body = {"model": self._model_name, "content": content, "stop_reason": None, "stop_sequence": None}
        return head | body | {"usage": self._usage()}

    def _ending(self) -> Json:
        output = self._output
        if output.finish_reason == "stop" and isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        return {"stop_reason": _STOP_REASONS.get(output.finish_reason or "", "end_turn"), "stop_sequence": None}

    def _usage(self) -> Json:
        return {"input_tokens": self._collector.num_prompt_tokens, "output_tokens": self._collector.num_tokens}


def _content(block: Block) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


def _input(arguments: str) -> Any:
    """It must be an object, even if the model was cut short or wrote no JSON."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_partial=True)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"invalid_json": arguments}
