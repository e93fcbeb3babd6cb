"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from continuo.entrypoints.offline.adapters import LoRARequest
from continuo.managers.outputs import Logprob, Output, PromptLogprobs, Rows

_Pooled = TypeVar("_Pooled")


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    routed_experts: Any = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    lora_request: LoRARequest | None = None
    logits: Rows | None = None  # these two are not vLLM's
    hidden_states: Rows | None = None

    @classmethod
    def of(cls, output: Output, text: str, lora_request: LoRARequest | None) -> "CompletionOutput":
        return cls(
            index=output.index,
            text=text,
            token_ids=output.token_ids,
            cumulative_logprob=output.cumulative_logprob,
            logprobs=output.logprobs,
            routed_experts=output.routed_experts,
            finish_reason="stop" if output.finish_reason == "tool_calls" else output.finish_reason,
            stop_reason=output.stop_reason,
            lora_request=lora_request,
            logits=output.logits,
            hidden_states=output.hidden_states,
        )

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    """One prompt's completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None
    outputs: list[CompletionOutput]
    finished: bool = True
    metrics: None = None  # as in vLLM's `LLM`, which keeps no times by default
    lora_request: LoRARequest | None = None
    num_cached_tokens: int = 0
    prompt_logits: Rows | None = None  # these two are not vLLM's
    prompt_hidden_states: Rows | None = None


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput(Generic[_Pooled]):
    request_id: str
    outputs: _Pooled
    prompt_token_ids: list[int]
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """One prompt's vector."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """One prompt's probabilities."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """One pair's score."""
