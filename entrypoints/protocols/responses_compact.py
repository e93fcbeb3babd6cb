"""/v1/responses/compact, whose output is the next request's input."""

from typing import Any

import msgspec

from continuo.configs.errors import InvalidRequestError
from continuo.entrypoints.protocols.bodies import Json, parse_body, without_nulls
from continuo.entrypoints.protocols.compaction import TRIGGER, kept_items
from continuo.entrypoints.protocols.responses import Responses, ResponsesBody
from continuo.entrypoints.protocols.service import Service


class CompactBody(ResponsesBody, kw_only=True):
    input: str | list[Any] = msgspec.field(default_factory=list)


class Compact(Responses):
    """Runs a response that ends in a compaction trigger, and lists what stays beside its summary."""

    body_type = CompactBody

    def __init__(self, parsed: Json, service: Service) -> None:
        body, _ = parse_body(parsed, CompactBody)
        if body.stream:
            raise InvalidRequestError("a compaction cannot be streamed", "stream")
        super().__init__(parsed | {"input": [*body.items, TRIGGER], "store": False}, service)

    def whole(self) -> Json:
        response = super().whole()
        summaries = [item for item in response["output"] if item["type"] == "compaction"]
        items = kept_items(self._items, self.service.client.max_model_len)
        kept = [_as_listed(item, f"msg_{self._request_id}_in{at}") for at, item in enumerate(items)]
        fields = {name: response[name] for name in ("id", "created_at", "usage")}
        return fields | {"object": "response.compaction", "output": [*kept, *summaries]}


def _as_listed(item: Json, item_id: str) -> Json:
    """Returns an input item in the full form that the API gives back."""
    if item.get("type") == "additional_tools":
        return {"id": item_id} | without_nulls(item)
    content = item["content"]
    parts = [{"type": "input_text", "text": content}] if isinstance(content, str) else content
    return {"id": item_id, "type": "message", "status": "completed"} | without_nulls(item) | {"content": parts}
