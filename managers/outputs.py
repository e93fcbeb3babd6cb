"""What callers get back. A whole reply is the sum of the deltas that a stream would give."""

from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from continuo.managers.messages import WeightVersion

FinishReason = Literal["stop", "length", "abort", "tool_calls"]
Rows = NDArray[np.float32]  # [tokens, width]: logits or last hidden states, each row those that predict its token


class Logprob(msgspec.Struct, frozen=True, gc=False):
    """One token's log-probability at one position."""

    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str


PromptLogprobs = list[dict[int, Logprob] | None]  # the first token has none


class ToolCall(msgspec.Struct):
    """A call of a tool. In a `Delta` it is a piece: the first has `id` and `name`, and their `arguments` add up."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON text


class Delta(msgspec.Struct):
    """A streamed piece of one output. `text` may lag `token_ids` while a stop string is being ruled out."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    prompt_logprobs: PromptLogprobs | None = None  # in an output's first delta
    routed_experts: Any = None  # this and the next are in its last
    weight_version: WeightVersion | None = None
    logits: Rows | None = None
    hidden_states: Rows | None = None
    prompt_logits: Rows | None = None  # this and the next are in an output's first delta
    prompt_hidden_states: Rows | None = None


class Output(msgspec.Struct):
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None = None  # for each token: itself first, then the likeliest ones
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    routed_experts: Any = None  # uint16 [prompt + output - 1, layers, experts for a token], or Ray's reference to it
    logits: Rows | None = None
    hidden_states: Rows | None = None

    @property
    def message(self) -> dict[str, Any]:
        """A chat reply as the assistant's message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(step[token_id].logprob for token_id, step in zip(self.token_ids, self.logprobs, strict=True))


class Result(msgspec.Struct):
    """One prompt's outputs. `text`, `token_ids` and the other properties are those of the first output."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: list[Output]
    num_cached_tokens: int = 0
    prompt: str | None = None  # if it was given as text
    prompt_logprobs: PromptLogprobs | None = None
    weight_version: WeightVersion = 0
    prompt_logits: Rows | None = None  # this and the next are from the prompt's second token on
    prompt_hidden_states: Rows | None = None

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

    @property
    def routed_experts(self) -> Any:
        return self.outputs[0].routed_experts

    @property
    def logits(self) -> Rows | None:
        return self.outputs[0].logits

    @property
    def hidden_states(self) -> Rows | None:
        return self.outputs[0].hidden_states

    @property
    def reasoning(self) -> str:
        return self.outputs[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.outputs[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self.outputs[0].message


class Embedding(msgspec.Struct):
    embedding: list[float]
    prompt_token_ids: list[int]


class Classification(msgspec.Struct):
    label: str  # the likeliest
    probs: list[float]  # in the order of the checkpoint's id2label
    prompt_token_ids: list[int]


class Ranking(msgspec.Struct):
    index: int  # in the documents that were given
    relevance_score: float
    document: str
